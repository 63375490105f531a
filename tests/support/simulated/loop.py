"""vLLM's engine loop, fed through a pipe."""

import multiprocessing
import os
import queue
import threading
import time
import traceback
from collections import deque
from concurrent.futures import Future

from vllm import SamplingParams
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import DPEngineCoreProc, EngineCore, EngineCoreProc, EngineShutdownState
from vllm.v1.executor import Executor
from vllm.v1.request import Request

from .client import Result


class Core(EngineCoreProc):
    """The real loop, without its sockets."""

    def __init__(self, config, outputs):
        self.input_queue, self.output_queue = queue.Queue(), outputs
        self._deferred_inputs = deque()
        self.engines_running = self.reject_new_requests = self.publish_dp_lb_stats = False
        self.enable_fault_tolerance = self._reported_idle = False
        self.shutdown_state = EngineShutdownState.RUNNING
        self.process_input_queue_block = True
        self._init_data_parallel(config)

        def on_failure():
            self.input_queue.put((EngineCoreRequestType.EXECUTOR_FAILED, b""))

        EngineCore.__init__(self, config, Executor.get_class(config), True, on_failure)

    @property
    def worker(self):
        return self.model_executor.driver_worker.worker

    def _handle_client_request(self, kind, request):
        if kind == "call":
            request()
        else:
            super()._handle_client_request(kind, request)


class LockStepCore(Core, DPEngineCoreProc):
    """The loop of a data-parallel mixture of experts. Its client starts the waves."""

    def __init__(self, config, outputs):
        self.dp_sync_interval = config.parallel_config.dp_sync_interval
        self.step_counter = self.current_wave = 0
        self.pending_pause = self.ignore_start_dp_wave = self.has_coordinator = False
        self.eep_scaling_state = None
        super().__init__(config, outputs)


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


def run(pipe, make_core):
    """Serve the client at the other end of `pipe` from the Core `make_core(outputs)`."""
    lock = threading.Lock()

    def send(key, value):
        with lock:
            pipe.send((key, value))

    multiprocessing.current_process().daemon = False  # Or it could start no workers.
    try:
        core = make_core(Outputs(send))
    except Exception as error:
        traceback.print_exc()
        send(0, error)
        return
    send(0, None)
    threading.Thread(target=_listen, args=(pipe, core, send), daemon=True).start()
    try:
        core.run_busy_loop()
    finally:
        core.shutdown()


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
