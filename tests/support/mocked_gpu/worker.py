"""Points vLLM's GPU worker at the CPU, and charges what it would allocate to the fake device."""

import functools
import weakref

import torch
from vllm.device_allocator.cumem import CuMemAllocator
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models import registry
from vllm.utils.extensible_tensor import ExtensibleTensor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

from .sleep_allocator import SleepAllocator

CPU = torch.device("cpu")


def install(gpu):
    _keep_tensors_on_the_cpu(gpu)
    _charge_weights(gpu)
    _charge_activations(gpu)
    # vLLM inspects a model's class in a subprocess, which would import everything once more.
    registry._run_in_subprocess = lambda function: function()


def _wrapping(owner, name):
    """Replace a method with the decorated function, which gets the original first."""
    original = getattr(owner, name)

    def decorate(wrapper):
        @functools.wraps(original)
        def method(*args, **kwargs):
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, method)

    return decorate


def _keep_tensors_on_the_cpu(gpu):
    def choose_device(worker, device):
        if device is not None:
            torch.cuda.set_device(device)

    Worker.device = property(lambda worker: CPU, choose_device)
    ExtensibleTensor.device = CPU

    @_wrapping(Worker, "init_device")
    def init_device(original, worker):
        worker.device_config.device_type = "cuda"
        return original(worker)

    @_wrapping(ExtensibleTensor, "__init__")
    def reserve_on_the_current_device(original, tensor, max_num_bytes, device=None, *args, **kw):
        original(tensor, max_num_bytes, f"cuda:{gpu.runtime.ordinal}", *args, **kw)

    @_wrapping(ExtensibleTensor, "resize_segments_")
    def grow(original, tensor, sizes, zero_new=False):
        # Zeroing a device that only poses as 80 GiB would exhaust the host, and change nothing.
        original(tensor, sizes, zero_new and not gpu.driver.accounting_only)


def _charge_weights(gpu):
    pool = CuMemAllocator.instance = SleepAllocator(gpu)

    @_wrapping(BaseModelLoader, "load_model")
    def load_model(original, *args, **kwargs):
        model = original(*args, **kwargs)
        size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        weakref.finalize(model, pool.allocate(gpu.weight_bytes or size))
        return model


def _charge_activations(gpu):
    @_wrapping(GPUModelRunner, "execute_model")
    def execute_model(original, runner, scheduler_output, *args, **kwargs):
        tokens = scheduler_output.total_num_scheduled_tokens
        size = gpu.activation_bytes * tokens // runner.max_num_tokens
        gpu.allocator.allocate(size)
        try:
            if kwargs.get("is_profile") and gpu.on_profile:
                gpu.on_profile()
            output = original(runner, scheduler_output, *args, **kwargs)
            if tokens and gpu.steps_queue_work:
                gpu.driver.queue_work()
            return output
        finally:
            gpu.allocator.free(size)
