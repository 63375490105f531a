"""The scheduler's line to its workers, and the bell by which they call it back."""

import dataclasses
import functools
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import vllm.envs
from vllm.utils.network_utils import get_ip
from vllm.v1.engine import EngineCoreRequestType

from kvcached.engine.bell import Bell
from kvcached.engine.messages import Order, Ranks, Report, Usage, Welcome

logger = logging.getLogger(__name__)

_TICK = 0.1


class Link:
    """Messages share the executor's queue with the steps, so workers see both in the same order.

    `tend` is called when the bell rings or `deadline` passes while the engine is idle. A busy
    engine looks at `due` before each step instead.
    """

    def __init__(self, core: Any, capacity: int, tend: Callable[[], None]) -> None:
        self.due = False
        """Set it to have memory tended before the next step, or as the engine goes idle."""
        self.deadline = math.inf
        self._core, self._tend = core, tend
        self._rung = threading.Event()
        self._reply: Future[list[Report]] | None = None
        self._closed = False
        self._inbox = getattr(core, "input_queue", None)
        self._entered = threading.RLock()
        self._in_lock_step = core.vllm_config.parallel_config.data_parallel_size > 1
        if self._inbox is None:
            self._guard_core()
        else:
            self._hook_idle_loop()
            self._hook_ready_response()
        if self._in_lock_step:
            self._hook_dummy_batches()
        ranks: list[Welcome] = self._call("kvcached_welcome")
        self._ranks = Ranks([rank.id for rank in ranks])
        self.name = ranks[0].name
        self.smallest_chunk = min(capacity, max(rank.smallest_chunk for rank in ranks))
        self.block_bytes = max(rank.block_bytes for rank in ranks)
        self._call("kvcached_attach", self.smallest_chunk, capacity)
        self._bell = Bell(functools.partial(self._call, "kvcached_connect"), self._host)
        self._thread = threading.Thread(target=self._listen, name="kvcached-bell", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def awaiting_reply(self) -> bool:
        return self._reply is not None

    def send(self, usage: Usage, order: Order = None) -> None:
        """One message at a time: `receive` comes next."""
        # First, so that a ring from now on is not lost.
        self._rung.clear()
        usage = self._ranks.brief(usage)
        self._reply = self._call("kvcached_exchange", usage, order, non_block=True)
        self.due = True

    def receive(self, *, wait: bool) -> Report | None:
        assert self._reply is not None
        if not wait and not getattr(self._reply, "poll", self._reply.done)():
            return None
        reply, self._reply = self._reply, None
        report = self._ranks.hear(reply.result())
        self.due = False
        if self._rung.is_set() or self._ranks.have_news:
            self.due = True
        return report

    def doze(self) -> None:
        """Sleep until the bell rings or a client has something to say."""
        if self._in_lock_step:
            # The other data-parallel ranks cannot take a step unless this one does.
            return
        if self._inbox is None:
            self._rung.wait(_TICK)
            return
        with self._inbox.not_empty:
            if not self._inbox.queue and not self.due:
                self._inbox.not_empty.wait()

    def await_ring(self, seconds: float) -> bool:
        """Whether the bell has rung since the last message, or does so in time."""
        return seconds > 0 and not self._in_lock_step and self._rung.wait(seconds)

    def close(self) -> None:
        self._closed = True

    def _host(self) -> str:
        """The address at which vLLM's own queue reaches workers on other nodes."""
        if not self._core.model_executor.uses_ray:
            return get_ip()
        import ray

        return ray.util.get_node_ip_address()

    def _call(self, method: str, *args: Any, non_block: bool = False) -> Any:
        timeout = vllm.envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
        executor = self._core.model_executor
        return executor.collective_rpc(method, timeout=timeout, args=args, non_block=non_block)

    def _hook_idle_loop(self) -> None:
        notify = self._core._notify_idle_state_callbacks

        def before_each_wait() -> None:
            notify()
            while self.due:
                self._tend()

        self._core._notify_idle_state_callbacks = before_each_wait

    def _hook_ready_response(self) -> None:
        """Tell front ends the id that is in the ledger. vLLM is about to make up another."""
        core, engine = self._core, self._core.vllm_config.instance_id
        core._make_ready_response = lambda: dataclasses.replace(
            type(core)._make_ready_response(core), instance_id=engine
        )

    def _hook_dummy_batches(self) -> None:
        """A rank with no requests, while others have some, neither schedules nor goes idle."""
        core, execute = self._core, self._core.execute_dummy_batch

        def after_tending() -> Any:
            if self.due and core.deferred_step is None:
                self._tend()
            return execute()

        core.execute_dummy_batch = after_tending

    def _wait_for_bell(self) -> bool:
        try:
            return self._bell.wait(_TICK)
        except ConnectionError:
            # With --nnodes, vLLM watches only the workers of its own node.
            if self._core.vllm_config.parallel_config.nnodes_within_dp > 1:
                self._stop_engine()
            return False

    def _stop_engine(self) -> None:
        """The engine's thread may be waiting for the lost worker, so end the others from here."""
        executor = self._core.model_executor
        if getattr(executor, "shutting_down", False):
            return
        logger.error("A worker of %s has gone, so the engine stops.", self.name)
        executor.is_failed = True
        executor.shutdown()
        if self._inbox is not None:
            self._inbox.put_nowait((EngineCoreRequestType.EXECUTOR_FAILED, b""))

    def _listen(self) -> None:
        while not self._closed:
            if self._wait_for_bell() or time.monotonic() >= self.deadline:
                self._rung.set()
                self.due = True
                if self._inbox is not None:
                    self._inbox.put_nowait((EngineCoreRequestType.WAKEUP, None))
            if self._inbox is None and self.due:
                self._tend_from_this_thread()
        self._bell.close()

    # An in-process engine has no loop to wake. It runs only inside its user's calls, so between
    # those calls the bell's thread may stand in for it.

    def _guard_core(self) -> None:
        def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(method)
            def call(*args: Any, **kwargs: Any) -> Any:
                with self._entered:
                    return method(*args, **kwargs)

            return call

        core_class = type(self._core)
        for name in dir(core_class):
            if not name.startswith("_") and callable(getattr(core_class, name)):
                setattr(self._core, name, guarded(getattr(self._core, name)))

    def _tend_from_this_thread(self) -> None:
        if not self._entered.acquire(blocking=False):
            return
        try:
            # A deferred step has been run but not sampled, and must keep its block ids till then.
            if not self._closed and getattr(self._core, "deferred_step", None) is None:
                self._tend()
        except Exception:
            logger.exception("kvcached could not tend to an idle engine's memory.")
        finally:
            self._entered.release()
