"""Decides when an engine's pool grows and shrinks, and whether requests should wait for it."""

import math
import time
from collections.abc import Callable
from typing import Any

from vllm.distributed.kv_events import KVEventBatch

from kvcached.engine import offload
from kvcached.engine.demand import Demand
from kvcached.engine.link import Link
from kvcached.engine.messages import Grow, Order, Report, Shrink, Usage
from kvcached.engine.pace import Pace
from kvcached.engine.pool import ElasticPool
from kvcached.engine.wishes import Wishes
from kvcached.memory.chunks import Chunks
from kvcached.settings import Settings

PUBLISH_EVERY = 0.25
"""Seconds between a busy engine's updates of the ledger, when nothing calls for one sooner."""
PUBLISH_ALONE = 2.0
"""The same with no neighbour to read them. A newcomer calls for one at once."""
GRACE = 0.1
"""Seconds that running requests get to finish, before they are preempted for a neighbour."""
SETTLE = 1.0
"""Seconds after giving back a chunk for which what is left of it stays unmapped, unless requests
need it. The neighbour often asks again, and can then have it at no cost."""
COLD_WAIT = 0.02
"""Seconds for which an engine with nothing running waits for growth, deaf to its clients."""
PATIENCE = 0.5
"""Seconds to wait for memory that a neighbour owes, before making do with our own."""
MAPPING_PATIENCE = 30.0
"""The same for memory that is ours and is being mapped."""


class Governor:
    """Runs on the engine's thread, between steps."""

    def __init__(
        self,
        scheduler: Any,
        core: Any,
        settings: Settings,
        preempt: Callable[[], bool],
    ) -> None:
        self._scheduler, self._settings, self._preempt = scheduler, settings, preempt
        self.pool: ElasticPool = scheduler.kv_cache_manager.block_pool
        self.demand = Demand(scheduler)
        capacity = self.pool.usable
        self.link = Link(core, capacity, lambda: self.tend(wait=True))
        self._chunks = Chunks(self.link.smallest_chunk, capacity)
        self.wishes = Wishes(scheduler, self.demand, self._chunks)
        self.pace = Pace(scheduler)
        self._gave_back_at = -math.inf
        self._owing_since: float | None = None
        self._short_since: float | None = None
        self._applied = self._trimmed = 0
        self._sent: Usage | None = None

        self.report = Report(reach=capacity)
        self.short = False
        """The last step left a request out for lack of blocks."""
        self.spare_requests = True
        """A running request that lacks a block sits the step out, and preempts nobody."""
        self.admitting = True
        self.overdue = False
        """Memory that we were promised has not come."""

        self._resize(self._chunks.end)
        self.tend(wait=True)
        self.link.start()

    def tend(self, *, wait: bool) -> None:
        """Exchange news with the workers and act on it. Only before a step is scheduled."""
        link = self.link
        if not link.awaiting_reply:
            self._send(self._usage())
        while (report := link.receive(wait=wait)) is not None:
            self.report = report
            self._chunks.room_alone = report.usable if report.alone else 0
            order = self._decide()
            usage = self._usage()
            if order is None and usage == self._sent:
                break
            self._send(usage, order)
        self._set_course()
        # vLLM publishes only after a step, and an idle engine takes none.
        if events := self._scheduler.kv_cache_manager.take_events():
            self._scheduler.kv_event_publisher.publish(KVEventBatch(time.time(), events))

    def grow_for(self, request: Any) -> None:
        """With nothing to run meanwhile, waiting here is quicker than going through empty steps."""
        size, began = self.pool.num_gpu_blocks, time.monotonic()
        self.tend(wait=True)
        while (
            self.pool.spare_cache
            and self.pool.num_gpu_blocks == size
            and self.demand.fresh_blocks_for(request) > self.pool.blank
            and self.link.await_ring(began + COLD_WAIT - time.monotonic())
        ):
            self.tend(wait=True)
        if self.pool.num_gpu_blocks > size:
            self.wishes.starved_seconds += time.monotonic() - began

    def tell(self) -> None:
        """Pass on what we want at once, and act later. Safe while a step is on its way."""
        if not self.link.awaiting_reply:
            self._send(self._usage())
        self.link.due = True

    def release_cache(self) -> None:
        """Give up all that no request uses, before any message that follows."""
        if self.link.awaiting_reply:
            self.report = self.link.receive(wait=True) or self.report
        order = self._drop_cache()
        self._send(self._usage(), order)
        self.tend(wait=True)

    def _send(self, usage: Usage, order: Order = None) -> None:
        self._sent = usage
        self.link.send(usage, order)

    def _usage(self) -> Usage:
        return self.wishes.usage(self.report, short=self.short, applied=self._applied)

    def _decide(self) -> Order:
        report, pool, chunks, now = self.report, self.pool, self._chunks, time.monotonic()
        assert self._sent is not None
        if (ready := min(report.ready, chunks.end)) > pool.num_gpu_blocks:
            self._resize(ready)
            self.short, self._short_since = False, None
        size = pool.num_gpu_blocks
        if report.failed:
            return self._shrink(size)
        idle = not self._scheduler.has_unfinished_requests() and self._sent.state == "idle"
        expired = idle and now >= self.wishes.active_at + self._settings.idle_release
        if report.trim > self._trimmed or (expired and self._has_something_to_release()):
            self._trimmed = report.trim
            if order := self._drop_cache():
                return order
        if size < chunks.end > report.target:
            return None
        if size > max(report.target, chunks.smallest):
            return self._give_back(now)
        self._owing_since, self.admitting, self._applied = None, True, report.command
        in_need = self.short or self._sent.demand > size
        if report.wish_denied and not in_need and now < self._gave_back_at + SETTLE:
            return None
        end = min(report.held, report.target, self._sent.wanted)
        # Less than a smallest chunk is worth mapping only if no more is to come.
        if end - chunks.end >= chunks.smallest or chunks.end < end == report.target:
            return Grow(chunks.push(end, contended=report.wish_denied))
        return None

    def _give_back(self, now: float) -> Order:
        pool, chunks, report = self.pool, self._chunks, self.report
        goal, keep = chunks.at_most(report.target), chunks.at_most(report.keep)
        self._gave_back_at = now
        self.admitting = not (pool.live > goal and report.demand_denied)
        if pool.live > keep and report.demand_denied:
            self._owing_since = self._owing_since or now
            while now >= self._owing_since + GRACE and self._staying() > keep and self._preempt():
                pass
        else:
            self._owing_since = None
        end = max(goal, self._smallest_end())
        return self._shrink(end) if end < pool.num_gpu_blocks else None

    def _staying(self) -> int:
        """With a connector, vLLM frees a request's blocks only once its last step has come back."""
        return self.pool.live - sum(len(blocks) for _, blocks in self._scheduler.deferred_frees)

    def _has_something_to_release(self) -> bool:
        return self._smallest_end() < self._chunks.end or self.pool.free_block_queue.cached > 0

    def _smallest_end(self) -> int:
        # A request that is being loaded cannot be preempted, so it keeps the room to finish.
        kept = self.pool.live + self._scheduler._parked_reserved_blocks
        return self._chunks.at_least(min(kept, self.pool.num_gpu_blocks))

    def _drop_cache(self) -> Order:
        self.pool.trim_cache(0)
        end = self._smallest_end()
        return self._shrink(end) if end < self._chunks.end else None

    def _shrink(self, end: int) -> Shrink:
        self._chunks.pop(end)
        order = Shrink(end, self._resize(end))
        return offload.follow(self._scheduler, order) if self._scheduler.connector else order

    def _resize(self, size: int) -> list[tuple[int, int]]:
        watermark = self._scheduler.scheduler_config.watermark
        self._scheduler.kv_cache_manager.watermark_blocks = int(watermark * size)
        if size < self.pool.num_gpu_blocks:
            return self.pool.shrink(size)
        self.pool.grow(size)
        return []

    def _set_course(self) -> None:
        """Settle how the steps until the next exchange treat a shortage."""
        report, pool, now = self.report, self.pool, time.monotonic()
        assert self._sent is not None
        size = pool.num_gpu_blocks
        mapping = self._chunks.end > size
        coming = mapping or report.target > size
        if self.short:
            self._short_since = self._short_since or now
        elif self._sent.wanted <= size or (report.wish_denied and not coming):
            self._short_since = None
        patience = MAPPING_PATIENCE if mapping else PATIENCE
        self.overdue = self._short_since is not None and now > self._short_since + patience
        hopeful = size < report.bound and not self.overdue
        # Where caches compete, ours is about as cold as what would pay, and is at hand.
        filling_up = coming and report.target >= report.reach
        pool.spare_cache = hopeful and (not report.wish_denied or filling_up)
        self.spare_requests = hopeful and (coming or not report.demand_denied)
        pool.usable = report.usable
        contended = report.demand_denied and not report.alone
        self.pace.adjust(contended=contended, full=self.short and not coming)
        if size > max(report.target, self._chunks.smallest):
            # Any request that finishes may let a chunk go.
            self.wishes.alarm = math.inf
        if self._sent.state != "idle":
            calm = report.alone and not (self.short or report.wish_denied)
            self.link.deadline = now + (PUBLISH_ALONE if calm else PUBLISH_EVERY)
        else:
            self.link.deadline = self.wishes.usual_until if self._sent.usual else math.inf
            if self._has_something_to_release():
                release_at = self.wishes.active_at + self._settings.idle_release
                self.link.deadline = min(self.link.deadline, release_at)
