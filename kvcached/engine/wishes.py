"""What an engine asks of the ledger, given its requests, its cache and its recent past."""

import math
import time
from typing import Any

from kvcached.engine.demand import Demand
from kvcached.engine.messages import Report, Usage
from kvcached.engine.pool import ElasticPool
from kvcached.memory.chunks import Chunks

LEAD_STEPS, CAPACITY_PER_LEAD = 2, 16
"""A busy engine keeps room for this many full steps of arrivals, since memory takes a few steps to
come, but no more than this fraction of what it may use."""
LINGER = 10.0
"""Seconds after its last request for which an engine still asks for what it usually needs."""
USUAL_SECONDS, DIP_SECONDS = 30.0, 0.5
"""For how long a peak of demand counts as usual, and how long a dip must last to free memory."""


class Peak:
    """The highest value of the last `seconds` at least, and of twice that at most."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._period = self._older = self._newer = 0

    def including(self, value: int, now: float) -> int:
        if (period := int(now // self._seconds)) > self._period:
            self._older = self._newer if period == self._period + 1 else 0
            self._period, self._newer = period, 0
        self._newer = max(self._newer, value)
        return max(self._older, self._newer)


class Wishes:
    def __init__(self, scheduler: Any, demand: Demand, chunks: Chunks) -> None:
        self._scheduler, self._demand, self._chunks = scheduler, demand, chunks
        self._pool: ElasticPool = scheduler.kv_cache_manager.block_pool
        self._lead = demand.cache_blocks_for(LEAD_STEPS * scheduler.max_num_scheduled_tokens)
        self._was_busy = False
        self._usual, self._recent = Peak(USUAL_SECONDS), Peak(DIP_SECONDS)
        self._starved_since: float | None = None
        self.starved_seconds = 0.0
        self.active_at = time.monotonic()
        self.alarm = math.inf
        """With fewer blank blocks than this, there is something new to tell the ledger."""

    @property
    def usual_until(self) -> float:
        return self.active_at + LINGER

    def set_starved(self, starved: bool) -> None:
        now = time.monotonic()
        if self._starved_since is not None:
            self.starved_seconds += now - self._starved_since
        self._starved_since = now if starved else None

    def usage(self, report: Report, *, short: bool, applied: int) -> Usage:
        pool, chunks, now = self._pool, self._chunks, time.monotonic()
        queue, size, live = pool.free_block_queue, pool.num_gpu_blocks, pool.live
        busy = self._scheduler.has_unfinished_requests()
        if busy or self._was_busy:
            self.active_at, self._was_busy = now, busy
        need = fresh = revived = lead = 0
        room = min(self._lead, report.usable // CAPACITY_PER_LEAD)
        since, wanted, self.alarm = 0.0, live + queue.cached, math.inf
        if busy:
            fresh, revived, need, since = self._demand.outlook(live, size, report.reach)
            if short:
                # Whatever the estimate says, what there is did not do.
                fresh = max(fresh, 1 + (pool.blank if pool.spare_cache else size - live - revived))
            step = chunks.step(wanted + fresh)
            # Until a request runs, asking for more would only make a neighbour slower to give.
            if self._scheduler.running or report.alone:
                lead = room
            self.alarm = fresh + max(step // 2, lead)
            if pool.blank >= self.alarm:
                wanted += min(pool.blank, self.alarm + step)
            else:
                wanted = chunks.goal(max(wanted + self.alarm, size + step))
                self.alarm = -1
        # Chunks go whole: the last that live blocks fill costs requests, and the last that the
        # cache fills costs cache, however much of them is blank.
        wanted = max(wanted, chunks.at_least(live + queue.cached))
        demand = max(live + fresh + revived, need, chunks.at_least(live))
        if busy:
            demand = max(demand, min(size, self._recent.including(demand, now)))
        peak = self._usual.including(demand if busy else 0, now) if now < self.usual_until else 0
        usual = chunks.whole(peak + min(peak, room // 2))
        # Topping it up at every new block would keep memory on the move.
        if lead // 2 <= size - demand < lead:
            lead = size - demand
        if self._starved_since is not None:
            self.set_starved(busy)
        return Usage(
            state="starved" if self._starved_since else "busy" if busy else "idle",
            live=live,
            cached=queue.cached,
            need=need,
            demand=demand,
            usual=usual,
            wanted=max(wanted, demand, min(usual, size)),
            since=since,
            # Blank or cached, that room is worth more than any neighbour's cache.
            cache=((math.ceil(time.time()), lead),) * bool(lead) + queue.ages(),
            applied=applied,
            short=short,
            starved_seconds=self.starved_seconds,
        )
