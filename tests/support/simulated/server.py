"""The inside of a simulated engine's process. Importing this imports vLLM, for the CPU."""

import json
import os
import queue
import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from concurrent.futures import Future
from pathlib import Path

from ..mocked_gpu import HIDDEN_PACKAGES, dlpack

os.environ.update(
    KVCACHED_CPU="1", VLLM_LOGGING_LEVEL=os.environ.get("VLLM_LOGGING_LEVEL", "WARNING")
)

# These look for a real driver behind the fake one.
sys.modules.update(dict.fromkeys(HIDDEN_PACKAGES))

import torch
from vllm import EngineArgs, ModelRegistry, SamplingParams, plugins
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCore, EngineCoreProc, EngineShutdownState
from vllm.v1.executor import UniProcExecutor
from vllm.v1.request import Request

from kvcached.engine import cpu_worker, worker
from kvcached.memory.device import cuda_device

from ..fake_driver import FakeDriver
from .client import Result, Setup
from .model import VOCABULARY
from .worker import SimulatedWorker

# Spares each engine the subprocess in which vLLM would inspect the class.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)


class Core(EngineCoreProc):
    """The real loop, without its sockets."""

    def __init__(self, config, outputs):
        self.input_queue, self.output_queue = queue.Queue(), outputs
        self._deferred_inputs = deque()
        self.engines_running = self.reject_new_requests = self.publish_dp_lb_stats = False
        self.enable_fault_tolerance = self._reported_idle = False
        self.shutdown_state = EngineShutdownState.RUNNING
        self.process_input_queue_block = True
        EngineCore.__init__(self, config, UniProcExecutor, collect_stats=True)

    @property
    def worker(self):
        return self.model_executor.driver_worker.worker

    def _handle_client_request(self, kind, request):
        if kind == "call":
            request()
        else:
            super()._handle_client_request(kind, request)


class Outputs:
    """Stands where the output queue would, and sends each request's result when it ends."""

    def __init__(self, send):
        self.open, self._send = {}, send

    def put_nowait(self, item):
        now = time.monotonic()
        for output in item[1].outputs:
            request, result = self.open[output.request_id]
            if output.new_token_ids and not result.tokens:
                result.first_token_at = now
            if output.prefill_stats:
                result.cached = output.prefill_stats.num_cached_tokens
            result.tokens += output.new_token_ids
            if output.finish_reason is not None:
                result.finished_at, result.preemptions = now, request.num_preemptions
                result.error = output.error and output.error.message
                del self.open[output.request_id]
                self._send(int(output.request_id), result)


def _use_fake_driver(setup):
    del os.environ["CUDA_VISIBLE_DEVICES"]  # The CPU platform hides every GPU.
    SimulatedWorker.driver = driver = FakeDriver.attach()
    driver.load()
    dlpack.install()
    # Given the exporter itself, torch would look for a CUDA stream.
    torch.from_dlpack = lambda array: torch.utils.dlpack.from_dlpack(array.__dlpack__())
    cpu_worker.host_device = lambda: cuda_device(0)
    if driver.accounting_only:
        # Such a device has no bytes to move. A GPU would copy a GiB in about a millisecond.
        worker.copy_kv_cache_blocks_inplace = lambda *args: None


def _config(setup, folder):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 1 << 20,
        "checkpoint_bytes": setup.shape.weight_bytes or 1,
    }
    Path(folder, "config.json").write_text(json.dumps(config))
    defaults = {"max_model_len": 4096, "max_num_seqs": 128, "max_num_batched_tokens": 2048}
    return EngineArgs(
        folder,
        served_model_name="simulated",
        skip_tokenizer_init=True,
        dtype="float16",
        worker_cls=f"{SimulatedWorker.__module__}.SimulatedWorker",
        **defaults | setup.options,
    ).create_engine_config()


def serve(pipe, setup):
    lock = threading.Lock()

    def send(key, value):
        with lock:
            pipe.send((key, value))

    os.environ.update(setup.env)
    try:
        SimulatedWorker.setup = setup
        if "FAKE_CUDA_STATE" in setup.env:
            _use_fake_driver(setup)
        if setup.prepare:
            setup.prepare()
        with tempfile.TemporaryDirectory() as folder:
            core = Core(_config(setup, folder), Outputs(send))
    except Exception as error:
        traceback.print_exc()
        send(0, error)
        return
    send(0, None)
    threading.Thread(target=_listen, args=(pipe, core, send), daemon=True).start()
    core.run_busy_loop()


def _listen(pipe, core, send):
    def answer(key, function, args):
        try:
            result = function(core, *args)
        except Exception as error:
            result = error
        if isinstance(result, Future):
            result.add_done_callback(lambda done: send(key, done.exception() or done.result()))
        else:
            send(key, result)

    while True:
        try:
            batch = pipe.recv()
        except EOFError:
            os._exit(0)
        inputs = []
        for key, what, args in batch:
            if callable(what):
                inputs.append(("call", lambda k=key, w=what, a=args: answer(k, w, a)))
                continue
            params = SamplingParams(max_tokens=args, ignore_eos=True, detokenize=False)
            request = Request(str(key), what, params, None, block_hasher=core.request_block_hasher)
            core.output_queue.open[str(key)] = request, Result(arrived_at=time.monotonic())
            inputs.append((EngineCoreRequestType.ADD, (request, 0)))
        for item in inputs:
            core.input_queue.put(item)


# Much of vLLM is imported on first use. Do that once, before the engines are forked.
with tempfile.TemporaryDirectory() as _folder:
    _config(Setup({}), _folder)
plugins.plugins_loaded = False
