"""How many blocks a scheduler's requests are about to need."""

import time
from itertools import islice
from typing import Any, NamedTuple

STEPS_AHEAD = 4
"""Waiting requests count as far as this many full steps would reach, or as much again as is live,
or the pool's size. The rest of a long queue waits for compute, not for memory."""


class Outlook(NamedTuple):
    fresh: int
    """Blocks that will soon be taken from the free ones."""
    revived: int
    """Cached blocks that the next request will hit."""
    need: int
    since: float


class Demand:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._cache_manager = scheduler.kv_cache_manager
        self._groups = [
            (manager.block_size, manager.max_admission_blocks_per_request or 1 << 60)
            for manager in self._cache_manager.coordinator.single_type_managers
        ]
        self._fresh: dict[str, int] = {}
        self._turn: tuple[str, float] = "", 0.0

    def blocks_for(self, tokens: int) -> int:
        """For one request of this length, over all groups."""
        return sum([min(-(-tokens // size), most) for size, most in self._groups])

    def cache_blocks_for(self, tokens: int) -> int:
        return sum(tokens // size for size, _ in self._groups)

    def outlook(self, live: int, size: int, reach: int) -> Outlook:
        """Requests that need more than `reach` blocks are left out: they would claim in vain."""
        scheduler = self._scheduler
        # One more block each sees the running requests through a block's worth of steps.
        fresh = len(scheduler.running) * len(self._groups) + self._cache_manager.watermark_blocks
        for request in scheduler._inflight_prefills:
            fresh += self.blocks_for(request.num_tokens)
            fresh -= self.blocks_for(request.num_computed_tokens)
        steps = self.cache_blocks_for(STEPS_AHEAD * scheduler.max_num_scheduled_tokens)
        queued, revived, first = self._queued(max(steps, live, size - live), reach)
        contenders = [*scheduler.running, *first]
        if not contenders:
            return Outlook(0, 0, 0, 0.0)
        tokens = [request.num_tokens + request.num_output_placeholders for request in contenders]
        # A turn lasts until the request that began it has finished.
        if self._turn[0] not in scheduler.requests:
            self._turn = contenders[tokens.index(max(tokens))].request_id, time.time()
        return Outlook(fresh + queued, revived, 1 + self.blocks_for(max(tokens)), self._turn[1])

    def _queued(self, horizon: int, reach: int) -> tuple[int, int, list[Any]]:
        scheduler = self._scheduler
        known, self._fresh = self._fresh, {}
        fresh = revived = 0
        first: list[Any] = []
        runnable = (r for r in scheduler.waiting if self.blocks_for(r.num_tokens) < reach)
        seats = scheduler.max_num_running_reqs - len(scheduler.running)
        for request in islice(runnable, max(0, seats)):
            # A look-up takes time, so only the next request's is kept up to date.
            if not first:
                first.append(request)
                blocks, revived = self._look_up(request)
            elif (blocks := known.get(request.request_id, -1)) < 0:
                blocks, _ = self._look_up(request)
            self._fresh[request.request_id] = blocks
            fresh += blocks
            if fresh >= horizon:
                break
        return fresh, revived, first

    def _look_up(self, request: Any) -> tuple[int, int]:
        """The fresh blocks that `request` needs, and the unused cached ones that it would hit."""
        blocks = self.blocks_for(request.num_tokens + 1)
        if not self._cache_manager.prefix_cache_lookup_enabled(request):
            return blocks, 0
        groups, tokens, _ = self._cache_manager.coordinator.find_longest_cache_hit(
            request.block_hashes, request.num_tokens - 1
        )
        fresh = self.blocks_for(request.num_tokens + 1 - tokens)
        return fresh, count_cached(groups)


def count_cached(groups: Any) -> int:
    return sum([block.era is not None for blocks in groups for block in blocks])
