"""What kvcached adds to vLLM's scheduler."""

import logging
import time
from typing import TYPE_CHECKING, Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.request_queue import SchedulingPolicy

from kvcached.engine import seams
from kvcached.engine.demand import count_cached
from kvcached.engine.governor import Governor
from kvcached.engine.pool import ElasticPool
from kvcached.settings import Settings
from kvcached.sizes import format_size

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as _Base
else:
    _Base = object

logger = logging.getLogger(__name__)

_REFUSALS = 3
"""vLLM may turn a request down for a passing reason. This many times in a row, it is too large."""


class ElasticScheduler(_Base):
    """Mixed in ahead of the scheduler class. Nothing here runs once per running request."""

    def __init__(self, *args: Any, core: Any, **kwargs: Any) -> None:
        with seams.BLOCK_POOL.wrapped(lambda _, *args, **kwargs: ElasticPool(*args, **kwargs)):
            super().__init__(*args, **kwargs)
        settings = Settings.from_environment()
        self.kvcached = governor = Governor(self, core, settings, self._kvcached_preempt)
        self._kvcached_timeout = settings.wait_timeout
        self._kvcached_steps_in_flight = self.vllm_config.max_concurrent_batches
        self._kvcached_most_cached = None
        if settings.max_cached_tokens is not None:
            self._kvcached_most_cached = governor.demand.cache_blocks_for(
                settings.max_cached_tokens
            )
        self._kvcached_left_out = False
        self._kvcached_starved_steps = 0
        self._kvcached_last_tried: Any = None
        self._kvcached_first: Any = None
        """A request that has found the engine idle, and may not find the blocks."""
        self._kvcached_too_large: dict[str, float] = {}
        logger.info(
            "kvcached is on: the KV cache of %s starts at %s and may grow to %s.",
            governor.link.name,
            self._kvcached_size(governor.pool.num_gpu_blocks),
            self._kvcached_size(governor.pool.usable),
        )

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        governor = self.kvcached
        pool = governor.pool
        stuck = False
        if self._kvcached_starved_steps:
            # By now every step that could free a block has come back.
            in_flight = self._kvcached_steps_in_flight if self.running else 1
            stuck = self._kvcached_starved_steps >= in_flight
            if stuck and not self._kvcached_has_errands():
                governor.link.doze()
        if self._kvcached_most_cached is not None:
            pool.trim_cache(self._kvcached_most_cached)
        if self._kvcached_first is not None:
            first, self._kvcached_first = self._kvcached_first, None
            governor.grow_for(first)
        elif governor.link.due:
            governor.tend(wait=stuck)

        self._kvcached_left_out, self._kvcached_last_tried = False, None
        output = super().schedule(*args, **kwargs)
        pool.correction = 0
        governor.pace.tokens += output.total_num_scheduled_tokens

        was_short = governor.short
        governor.short = short = self._kvcached_left_out or self.prefill_kv_stopped
        if not output.total_num_scheduled_tokens or self._kvcached_starved_steps:
            starved = short and not output.total_num_scheduled_tokens
            self._kvcached_starved_steps = self._kvcached_starved_steps + 1 if starved else 0
            governor.wishes.set_starved(starved)
            refused = self._kvcached_starved_steps >= _REFUSALS and self.prefill_kv_stopped
            if refused and self._kvcached_last_tried and pool.all_on_offer:
                # vLLM has the last word on what a request needs, or a low estimate would hang it.
                governor.demand.needs_more_than(self._kvcached_last_tried, pool.num_gpu_blocks - 1)
            if not self.has_unfinished_requests():
                self._kvcached_too_large.clear()
                governor.link.due = True
        alarm = governor.wishes.alarm
        if pool.blank < alarm or (short and (alarm >= 0 or not was_short)):
            governor.tell()
        return output

    def add_request(self, request: Any) -> None:
        super().add_request(request)
        governor = self.kvcached
        if self._kvcached_starved_steps:
            governor.link.due = True
        elif len(self.requests) == 1 and governor.demand.blocks_for(request) > governor.pool.blank:
            self._kvcached_first = request

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        was_reset = super().reset_prefix_cache(*args, **kwargs)
        if was_reset and self.pause_state != PauseState.UNPAUSED:
            # Sleep comes next, and waking should have nothing to map but the smallest chunk.
            self.kvcached.release_cache()
        self.kvcached.link.due = True
        return was_reset

    def shutdown(self) -> None:
        self.kvcached.link.close()
        super().shutdown()

    def _request_blocks_can_be_freed(self, request: Any) -> bool:
        """vLLM asks this before it preempts, and on a no leaves the needy request out instead."""
        if self.kvcached.spare_requests:
            self._kvcached_left_out = True
            return False
        return super()._request_blocks_can_be_freed(request)

    def _free_request_blocks(self, request: Any) -> None:
        # vLLM asks the question above here too, and means whether a connector is done with them.
        governor = self.kvcached
        spare, governor.spare_requests = governor.spare_requests, False
        super()._free_request_blocks(request)
        governor.spare_requests = spare

    def _get_local_prefix_cache_hit(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        hit = super()._get_local_prefix_cache_hit(request, *args, **kwargs)
        governor = self.kvcached
        pool = governor.pool
        if not governor.admitting:
            pool.correction = -pool.num_gpu_blocks
            return hit
        self._kvcached_last_tried = request
        if pool.spare_cache:
            # vLLM counts the cached blocks that a request hits among the free ones that it takes.
            pool.correction = count_cached(hit[0].blocks)
        elif governor.report.demand_denied and not governor.report.alone:
            # A share moves. Filled to the brim, it would soon cost a running request its place.
            pool.correction = -governor.demand.for_running()
        return hit

    def _handle_blocked_waiting_request(self, request: Any) -> bool:
        """False lets the requests behind this one go first."""
        if not super()._handle_blocked_waiting_request(request):
            return False
        governor = self.kvcached
        # It is left over from the request before, and one that holds blocks gets no look-up.
        governor.pool.correction = 0
        need, report = 1 + governor.demand.blocks_for(request), governor.report
        if need <= governor.pool.num_gpu_blocks:
            self._kvcached_too_large.pop(request.request_id, None)
            return True
        now = time.monotonic()
        waited = now - self._kvcached_too_large.setdefault(request.request_id, now)
        if need > report.bound or waited > self._kvcached_timeout:
            self._kvcached_fail(request, need)
            return False
        if (
            need > report.reach
            or governor.overdue
            or (report.demand_denied and need > report.target)
        ):
            self._kvcached_left_out = True
            return False
        return True

    def _kvcached_has_errands(self) -> bool:
        """Whether a step that runs no request still has something to do."""
        connectors = filter(None, (self.connector, self.ec_connector))
        return bool(self.grammar_compile_error_reqs or self.finished_req_ids) or any(
            connector.has_pending_push_work() for connector in connectors
        )

    def _kvcached_fail(self, request: Any, need: int) -> None:
        governor = self.kvcached
        size = self._kvcached_size(need)
        what = f"This request's {request.num_tokens} tokens need {size} of KV cache"
        if need > governor.report.bound:
            error = RequestError(
                "validation_error",
                f"{what}, but limits, floors and the budget allow {governor.link.name} at most "
                f"{self._kvcached_size(governor.report.bound)}. Shorten the request, or see "
                "`kvctl list` and `kvctl limit`.",
            )
        else:
            error = RequestError(
                "out_of_memory",
                f"{what}, which {governor.link.name} could not get in "
                f"{self._kvcached_timeout:g} s. {governor.report.holders}",
                retryable=True,
            )
        logger.warning("%s", error.message)
        self._kvcached_too_large.pop(request.request_id, None)
        # vLLM finishes the requests in here with their errors, whatever the cause.
        self.grammar_compile_error_reqs[request.request_id] = error

    def _kvcached_preempt(self) -> bool:
        if not self.running:
            return False
        victim = self.running[-1]
        if self.policy == SchedulingPolicy.PRIORITY:
            victim = max(self.running, key=lambda request: (request.priority, request.arrival_time))
        self.running.remove(victim)
        self._preempt_request(victim, time.monotonic())
        return True

    def _kvcached_size(self, blocks: int) -> str:
        return format_size(blocks * self.kvcached.link.block_bytes)
