"""Replaces `torch.cuda` and `torch.accelerator` with an H100 whose memory is the fake driver's."""

import functools
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch

# Dynamo indexes torch's functions when first used, and must find the real ones.
import torch._dynamo

from . import streams
from .gpu import CAPABILITY, NAME

# Torch and other libraries would go on to call CUDA from C++, so they still see no GPU.
DECEIVED_PACKAGES = ("vllm", "kvcached", "tests", "__main__")


def install(gpu):
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    _replace_devices(gpu)
    _replace_memory(gpu)
    _replace_streams(gpu)
    _replace_tensor_methods()


def _replace(owner, **replacements):
    for name, replacement in replacements.items():
        assert hasattr(owner, name), f"{owner.__name__} has no {name} in this version of torch"
        setattr(owner, name, replacement)


def _for_any_device(function):
    return lambda *args, **kwargs: function()


def _returning(value):
    return lambda *args, **kwargs: value


def _if_deceived(answer=lambda: True):
    def ask(*args):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return caller.partition(".")[0] in DECEIVED_PACKAGES and answer()

    return ask


def _replace_devices(gpu):
    runtime = gpu.runtime

    def set_device(device):
        ordinal = device if isinstance(device, int) else torch.device(device).index
        runtime.set_device(runtime.ordinal if ordinal is None else ordinal)

    def synchronize(device=None):
        if streams.Graph.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        runtime.synchronize()

    def properties(device=None):
        ordinal = device if isinstance(device, int) else runtime.ordinal
        return SimpleNamespace(
            name=NAME,
            major=CAPABILITY[0],
            minor=CAPABILITY[1],
            uuid=gpu.driver.uuid(runtime.visible_devices()[ordinal]).removeprefix("GPU-"),
            total_memory=gpu.driver.capacity,
            is_integrated=0,
            multi_processor_count=132,
            warp_size=32,
            regs_per_multiprocessor=65536,
            max_threads_per_multi_processor=2048,
            shared_memory_per_multiprocessor=233472,
            shared_memory_per_block_optin=232448,
        )

    def count():
        return len(runtime.visible_devices())

    for module in (torch.cuda, torch.accelerator):
        _replace(module, is_available=_if_deceived(), device_count=count, synchronize=synchronize)
    _replace(
        torch.cuda,
        _device_count_nvml=count,
        is_initialized=_if_deceived(lambda: runtime.initialized),
        set_device=set_device,
        current_device=lambda: runtime.ordinal,
        get_device_capability=_returning(CAPABILITY),
        get_device_name=_returning(NAME),
        get_device_properties=properties,
        current_blas_handle=_returning(0),
    )
    _replace(
        torch.accelerator,
        set_device_index=set_device,
        current_device_index=lambda: runtime.ordinal,
        device_index=_for_any_device(nullcontext),
    )


def _replace_memory(gpu):
    allocator = gpu.allocator

    def set_fraction(fraction, device=None):
        if not isinstance(fraction, float) or not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        gpu.memory_fractions.append(fraction)
        allocator.fraction = fraction

    for module in (torch.cuda, torch.accelerator):
        _replace(
            module,
            empty_cache=lambda: allocator.empty_cache(),
            memory_stats=_for_any_device(allocator.stats),
            memory_allocated=_for_any_device(lambda: allocator.allocated),
            memory_reserved=_for_any_device(lambda: allocator.reserved),
            max_memory_allocated=_for_any_device(lambda: allocator.peak_allocated),
            max_memory_reserved=_for_any_device(lambda: allocator.peak_reserved),
            reset_peak_memory_stats=_for_any_device(allocator.reset_peaks),
        )
    _replace(torch.accelerator, get_memory_info=_for_any_device(gpu.runtime.memory_info))
    _replace(
        torch.cuda,
        mem_get_info=_for_any_device(gpu.runtime.memory_info),
        memory_snapshot=_for_any_device(list),
        set_per_process_memory_fraction=set_fraction,
        get_per_process_memory_fraction=_for_any_device(lambda: allocator.fraction),
    )


def _replace_streams(gpu):
    stream = streams.Stream()
    streams.Graph.counts = gpu.graphs
    _replace(torch, Stream=streams.Stream, Event=streams.Event)
    for module in (torch.cuda, torch.accelerator):
        _replace(module, current_stream=_returning(stream), set_stream=_returning(None))
    _replace(
        torch.cuda,
        Stream=type("Stream", (streams.Stream,), {}),
        Event=type("Event", (streams.Event,), {}),
        stream=_for_any_device(nullcontext),
        default_stream=_returning(stream),
        CUDAGraph=streams.Graph,
        graph=streams.capture,
        graph_pool_handle=_returning((0, 1)),
        is_current_stream_capturing=lambda: streams.Graph.capturing is not None,
    )


def _replace_tensor_methods():
    def zeroed(allocate):
        @functools.wraps(allocate)
        def allocate_zeroed(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            tensor.detach().zero_()
            return tensor

        return allocate_zeroed

    # Skipped kernels leave their outputs untouched, and garbage would be used as indices.
    _replace(torch, empty=zeroed(torch.empty), empty_like=zeroed(torch.empty_like))
    _replace(
        torch.Tensor,
        new_empty=zeroed(torch.Tensor.new_empty),
        is_cuda=property(_if_deceived()),
        is_pinned=_returning(True),
        pin_memory=lambda tensor: tensor,
        record_stream=_returning(None),
    )
