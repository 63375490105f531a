"""An emulation of the policy of ovg-project/kvcached, from its published behaviour.

Pages go to whoever asks first, and nobody can ask for them back. An engine maps them on its
scheduler's thread, keeps a reserve of empty ones, and caps its prefix cache whatever is free.

It is an account kept beside a stock engine, and flatters the peer in three ways: pages never
fragment, a page costs one mapping for all layers, and the kernels do not pay for that layout.
"""

import mmap
import time
from dataclasses import dataclass
from pathlib import Path

from kvcached.sizes import MiB
from tests.support.fake_driver import H100

RESERVE_PAGES = 10
_TAKE, _GIVE = ("cuMemCreate", "cuMemMap", "cuMemSetAccess"), ("cuMemUnmap", "cuMemRelease")


@dataclass(frozen=True)
class PeerPolicy:
    """Call it in an engine's process, before the engine starts."""

    board: Path
    """A file with one 64-bit count of pages for each engine."""
    seat: int
    pool_bytes: int
    layers: int
    block_bytes: int
    cached_blocks: int | None

    @property
    def page_bytes(self):
        return self.layers * 2 * 2 * MiB

    def seconds(self, calls):
        return sum(H100[name].fixed + H100[name].per_byte * self.page_bytes for name in calls)

    def __call__(self):
        from vllm.v1.core import kv_cache_coordinator

        kv_cache_coordinator.BlockPool = _pool_class(self)


def _pool_class(policy):
    from kvcached.engine.pool import ElasticPool

    with policy.board.open("r+b") as file:
        board = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    pages = policy.pool_bytes // policy.page_bytes
    page_blocks = policy.page_bytes // policy.block_bytes

    class PeerPool(ElasticPool):
        """Our pool lends its count of cached blocks. All of its ids exist from the start."""

        def __init__(self, num_gpu_blocks, *args, **kwargs):
            super().__init__(num_gpu_blocks, *args, **kwargs)
            self.grow(num_gpu_blocks)
            board[policy.seat] = min(RESERVE_PAGES, pages // len(board))
            self._look()

        def new_step_starts(self):
            super().new_step_starts()
            self._look()

        def get_num_free_blocks(self):
            return self._reach - self.live

        def get_new_blocks(self, num_blocks):
            self.trim_cache(max(0, self._reach - self.live - num_blocks))
            blocks = super().get_new_blocks(num_blocks)
            self._settle()
            return blocks

        def free_blocks(self, *args, **kwargs):
            super().free_blocks(*args, **kwargs)
            if policy.cached_blocks is not None:
                self.trim_cache(policy.cached_blocks)
            self._settle()

        def reset_prefix_cache(self):
            self.trim_cache(0)
            self._settle()
            return self.live == 1

        def _look(self):
            within_reach = board[policy.seat] + max(0, pages - sum(board))
            self._reach = min(self.num_gpu_blocks, within_reach * page_blocks)

        def _settle(self):
            held, used = board[policy.seat], -(-(self.num_gpu_blocks - self.blank) // page_blocks)
            if change := min(max(held, used), used + RESERVE_PAGES) - held:
                board[policy.seat] += change
                time.sleep(abs(change) * policy.seconds(_TAKE if change > 0 else _GIVE))

    return PeerPool
