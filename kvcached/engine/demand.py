"""How many blocks a scheduler's requests are about to need."""

import time
from itertools import chain, islice
from typing import Any, NamedTuple

from vllm.v1.core.single_type_kv_cache_manager import (
    CircularBufferManager,
    CrossAttentionManager,
    MambaManager,
)

STEPS_AHEAD = 10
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
        self._groups: list[tuple[int, int]] = []
        """Tokens in a block and the most blocks, of each group that grows with the sequence."""
        self._encoder_block_sizes: list[int] = []
        self._state_blocks = 0
        for manager, group in zip(
            self._cache_manager.coordinator.single_type_managers,
            scheduler.kv_cache_config.kv_cache_groups,
            strict=True,
        ):
            most = group.max_allocated_blocks_per_request(scheduler.vllm_config)
            if isinstance(manager, MambaManager | CircularBufferManager):
                self._state_blocks += most
            elif isinstance(manager, CrossAttentionManager):
                self._encoder_block_sizes.append(manager.block_size)
            else:
                self._groups.append((manager.block_size, most))
        self._drafts = scheduler.num_spec_tokens + scheduler.num_lookahead_tokens
        # One more block each sees a running request through a block's worth of steps.
        self._per_running = len(self._groups) + bool(self._state_blocks)
        self._per_running += self.cache_blocks_for(self._drafts)
        self._ahead = self.cache_blocks_for(STEPS_AHEAD * scheduler.max_num_scheduled_tokens)
        self._fresh: dict[str, int] = {}
        self._turn: tuple[str, float] = "", 0.0
        self._underrated: tuple[str, int] = "", 0

    def blocks_for(self, request: Any) -> int:
        """All that `request` needs at its present length."""
        tokens = request.num_tokens + request.num_output_placeholders + self._drafts
        blocks = self._state_blocks + self._token_blocks(tokens)
        for size in self._encoder_block_sizes:
            embeddings = map(request.get_num_encoder_embeds, range(len(request.mm_features)))
            blocks += -(-sum(embeddings) // size)
        name, at_least = self._underrated
        return max(blocks, at_least) if request.request_id == name else blocks

    def fresh_blocks_for(self, request: Any) -> int:
        """As of the last outlook, which leaves out a request that cannot run soon."""
        return self._fresh.get(request.request_id, 0)

    def needs_more_than(self, request: Any, blocks: int) -> None:
        """Take note that vLLM has turned `request` down with `blocks` to spare."""
        self._underrated = request.request_id, blocks + 1

    def cache_blocks_for(self, tokens: int) -> int:
        return sum(tokens // size for size, _ in self._groups)

    def for_running(self) -> int:
        """What the running requests will take in the next few steps."""
        return len(self._scheduler.running) * self._per_running

    def outlook(self, live: int, size: int, reach: int) -> Outlook:
        """Requests that need more than `reach` blocks are left out: they would claim in vain."""
        scheduler = self._scheduler
        fresh = self.for_running() + self._cache_manager.watermark_blocks
        loading = list(scheduler.kv_holding_waiting)
        for request in chain(scheduler._inflight_prefills, loading):
            fresh += self._token_blocks(request.num_tokens)
            fresh -= self._token_blocks(request.num_computed_tokens)
        queued, revived, first = self._queued(max(self._ahead, live, size - live, 1), reach)
        contenders = [*scheduler.running, *loading, *first]
        if not contenders:
            return Outlook(0, 0, 0, 0.0)
        tokens = [request.num_tokens for request in contenders]
        longest = contenders[tokens.index(max(tokens))]
        # A turn lasts until the request that began it has finished.
        if self._turn[0] not in scheduler.requests:
            self._turn = longest.request_id, time.time()
        need = 1 + max(map(self.blocks_for, [longest, *first]))
        return Outlook(fresh + queued, revived, need, self._turn[1])

    def _token_blocks(self, tokens: int) -> int:
        return sum([min(-(-tokens // size), most) for size, most in self._groups])

    def _queued(self, horizon: int, reach: int) -> tuple[int, int, list[Any]]:
        scheduler = self._scheduler
        known, self._fresh = self._fresh, {}
        fresh = revived = 0
        first: list[Any] = []
        waiting = chain(scheduler.async_kv_waiting, scheduler.waiting)
        runnable = (request for request in waiting if self.blocks_for(request) < reach)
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
        groups, hit = (), 0
        if self._cache_manager.prefix_cache_lookup_enabled(request):
            groups, hit, _ = self._cache_manager.coordinator.find_longest_cache_hit(
                request.block_hashes, request.num_tokens - 1
            )
        others = self.blocks_for(request) - self._token_blocks(request.num_tokens)
        return others + self._token_blocks(request.num_tokens + 1 - hit), count_cached(groups)


def count_cached(groups: Any) -> int:
    return sum([block.era is not None for blocks in groups for block in blocks])
