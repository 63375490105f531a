"""vLLM's block pool, holding only the blocks that are backed."""

import time
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import FreeKVCacheBlockQueue, KVCacheBlock

_ERAS = 64
_ERA_SECONDS = 0.05
_PARTS = 24
"""In which the cache's ages are published."""


@dataclass(slots=True, eq=False)
class Era:
    """Cached blocks that were last used at about the same time."""

    began: float
    last_used: float
    blocks: int = 0


@dataclass(slots=True, eq=False, repr=False)
class Block(KVCacheBlock):
    era: Era | None = None


class AgedQueue(FreeKVCacheBlockQueue):
    """vLLM's free queue, blank blocks first and then the cache from cold to hot, with its ages."""

    def __init__(self) -> None:
        super().__init__([])
        self.cached = 0
        self._eras: list[Era] = []

    def append_n(self, blocks: list[Block]) -> None:
        if not blocks:
            return
        now = time.time()
        era = self._eras[-1] if self._eras else None
        if era is None or (now - era.began > _ERA_SECONDS and era.blocks * _ERAS >= self.cached):
            self._eras.append(era := Era(now, now))
        era.last_used = now
        era.blocks += len(blocks)
        self.cached += len(blocks)
        for block in blocks:
            block.era = era
        FreeKVCacheBlockQueue.append_n(self, blocks)

    def popleft_n(self, n: int) -> list[Block]:
        blank = self.num_free_blocks - self.cached
        blocks = FreeKVCacheBlockQueue.popleft_n(self, n)
        if n > blank:
            self.forget(blocks[blank:] if blank else blocks)
        return blocks

    def forget(self, blocks: Any) -> int:
        """Stop counting `blocks` as cache, and return how many were."""
        count = 0
        for block in blocks:
            if (era := block.era) is not None:
                era.blocks -= 1
                block.era = None
                count += 1
        self.cached -= count
        return count

    def ages(self) -> tuple[tuple[float, int], ...]:
        """Time of last use and size of a few parts of the cache, hottest first."""
        self._eras = [era for era in self._eras if era.blocks]
        parts: list[tuple[float, int]] = []
        for era in reversed(self._eras):
            if parts and parts[-1][1] * _PARTS < self.cached:
                parts[-1] = parts[-1][0], parts[-1][1] + era.blocks
            else:
                parts.append((round(era.last_used, 3), era.blocks))
        return tuple(parts)


class ElasticPool(BlockPool):
    """Its blocks are the ids below `num_gpu_blocks`, and that number moves."""

    num_gpu_blocks: int

    def __init__(self, num_gpu_blocks: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(1, *args, **kwargs)
        self.free_block_queue = AgedQueue()
        self.null_block = self.blocks[0] = Block(0, pool=self._weak_self, is_null=True)
        self.usable = num_gpu_blocks
        """The size that usage is a share of. It does not depend on what neighbours do."""
        self.spare_cache = False
        """Count no cached block as free, because growing is better than evicting."""
        self.correction = 0
        """Added to the free count while vLLM decides on one waiting request."""

    @property
    def live(self) -> int:
        """Blocks in use, the null block among them."""
        return self.num_gpu_blocks - self.free_block_queue.num_free_blocks

    @property
    def blank(self) -> int:
        return self.free_block_queue.num_free_blocks - self.free_block_queue.cached

    @property
    def all_on_offer(self) -> bool:
        return (self.blank if self.spare_cache else self.free_block_queue.num_free_blocks) == (
            self.num_gpu_blocks - 1
        )

    def get_num_free_blocks(self) -> int:
        queue = self.free_block_queue
        if self.spare_cache:
            return queue.num_free_blocks - queue.cached + self.correction
        return queue.num_free_blocks + self.correction

    def get_usage(self) -> float:
        return (self.live - 1) / max(self.usable - 1, self.num_gpu_blocks - 1, 1)

    def touch(self, blocks: Any) -> None:
        self.free_block_queue.forget(blocks)
        BlockPool.touch(self, blocks)

    def deprioritize_blocks(self, blocks: Any) -> None:
        blocks = list(blocks)
        self.free_block_queue.forget(blocks)
        super().deprioritize_blocks(blocks)

    def reset_prefix_cache(self) -> bool:
        spare_cache, self.spare_cache, self.correction = self.spare_cache, False, 0
        if was_reset := super().reset_prefix_cache():
            self.free_block_queue.forget(self.blocks)
        self.spare_cache = spare_cache
        return was_reset

    def grow(self, size: int) -> None:
        """Take in the ids up to `size`, which every rank has backed and zeroed."""
        new = [Block(index, pool=self._weak_self) for index in range(self.num_gpu_blocks, size)]
        self.blocks += new
        self.num_gpu_blocks = size
        # Behind the blank blocks that are there, so that low ids go first and few need moving.
        self.free_block_queue.insert_before_cached(new)

    def trim_cache(self, keep: int) -> None:
        """Evict all but the hottest `keep` cached blocks."""
        queue = self.free_block_queue
        if (excess := queue.cached - keep) <= 0:
            return
        block, coldest = queue._cached_head, []
        for _ in range(excess):
            coldest.append(block)
            self._maybe_evict_cached_block(block)
            block = block.next_free_block
        self.deprioritize_blocks(coldest)

    def shrink(self, size: int) -> list[tuple[int, int]]:
        """Give up the ids from `size` on, at the cost of only the blank and the coldest blocks.

        Every other block up there trades ids with one of those. It stays the same object, so its
        request and its place in the queue are untouched. Returns the copies that this calls for,
        which must reach the workers before the next step does.
        """
        dropped = self.free_block_queue.popleft_n(self.num_gpu_blocks - size)
        for block in dropped:
            self._maybe_evict_cached_block(block)
        leaving = {block.block_id for block in dropped}
        holes = [block for block in dropped if block.block_id < size]
        survivors = [block for block in self.blocks[size:] if block.block_id not in leaving]
        moves = []
        for block, hole in zip(survivors, holes, strict=True):
            if block.ref_cnt or block.block_hash is not None:
                moves.append((block.block_id, hole.block_id))
            self._renumber(block, hole)
        del self.blocks[size:]
        self.num_gpu_blocks = size
        return moves

    def _renumber(self, block: Block, hole: Block) -> None:
        if block.block_hash is not None:
            self.move_block_hashes(block, hole)
            block.set_block_hash(hole.block_hash, hole.block_hash_num_tokens)
        if self.metrics_collector is not None:
            sampled = self.metrics_collector.block_metrics
            if block.block_id in sampled:
                sampled[hole.block_id] = sampled.pop(block.block_id)
        block.block_id = hole.block_id
        self.blocks[block.block_id] = block
