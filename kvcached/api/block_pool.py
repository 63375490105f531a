"""Numbered blocks for a paged cache, backed as they are needed."""

import operator
import threading
import time
from bisect import bisect_right
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from kvcached.api.owner import MemoryOwner
from kvcached.api.region import check_timeout
from kvcached.errors import Misuse, OutOfMemory
from kvcached.memory.chunks import Chunks
from kvcached.memory.geometry import Geometry
from kvcached.memory.intervals import Intervals
from kvcached.memory.sparse import page_size

if TYPE_CHECKING:
    from kvcached.api.tenant import Tenant

MAX_BLOCKS = 1 << 27
MAX_SEGMENTS = 1 << 12


class BlockPool(MemoryOwner):
    """Block `b` is bytes `b * block_bytes` onward of every segment, and never moves.

    A block is zero the first time that it is handed out, and may later hold what its last user
    left. Freed blocks stay backed until a neighbour asks for the memory, or until `trim`.

    >>> import kvcached, numpy
    >>> with kvcached.Tenant(device="cpu") as tenant:
    ...     pool = tenant.block_pool(num_blocks=1000, block_bytes=4096, segments=2)
    ...     ids = pool.alloc(3)
    ...     numpy.from_dlpack(pool.segment(1)).reshape(1000, 4096)[ids] = 7
    ...     pool.free(ids)
    """

    def __init__(self, tenant: "Tenant", num_blocks: int, block_bytes: int, segments: int) -> None:
        for name, value, most in (
            ("num_blocks", num_blocks, MAX_BLOCKS),
            ("block_bytes", block_bytes, 1 << 40),
            ("segments", segments, MAX_SEGMENTS),
        ):
            if not 0 < value <= most:
                raise Misuse(f"{name}={value} is not valid: use 1 to {most}.")
        tenant._account.check_open()
        self.num_blocks, self.block_bytes, self.segments = num_blocks, block_bytes, segments
        page = page_size(tenant._account.device.backend)
        self._geometry = Geometry.packed([block_bytes] * segments, num_blocks, page)
        self._sizes = Chunks(max(1, page // block_bytes), num_blocks)
        self._chunks: list[tuple[int, int]] = []
        self._backed = Intervals()
        self._free: list[int] = []
        """Handed out from the end."""
        self._live: set[int] = set()
        self._lock = threading.Lock()
        self._resizing = threading.Lock()
        super().__init__(tenant, self._geometry.size, "pool")

    def alloc(self, count: int, timeout: float | None = None) -> list[int]:
        """Ids of `count` blocks, backed on return. Raises OutOfMemory after `timeout` seconds.

        >>> import kvcached
        >>> with kvcached.Tenant(device="cpu") as tenant:
        ...     sorted(tenant.block_pool(100, 4096).alloc(3))
        [0, 1, 2]
        """
        with self._lock:
            free = self._free
            if 0 < count <= len(free):
                ids = free[-count:]
                del free[-count:]
                self._live.update(ids)
                return ids
        return self._alloc_slowly(operator.index(count), timeout)

    def free(self, ids: Iterable[int]) -> None:
        """Give blocks back. If any id is not allocated, raises Misuse and frees none.

        >>> import kvcached
        >>> with kvcached.Tenant(device="cpu") as tenant:
        ...     pool = tenant.block_pool(100, 4096)
        ...     pool.free(pool.alloc(1) * 2)
        Traceback (most recent call last):
        kvcached.errors.Misuse: Block ... is not allocated from this pool, or is named twice.
        """
        if type(ids) is not list or type(sum(ids)) is not int:
            ids = [operator.index(block) for block in ids]
        with self._lock:
            live = self._live
            expected = len(live) - len(ids)
            live.difference_update(ids)
            if len(live) == expected and ids:
                self._free += ids
                return
            culprit = self._undo_free(ids) if ids else None
        _ = self._region.sparse
        if culprit is not None:
            raise Misuse(f"Block {culprit} is not allocated from this pool, or is named twice.")

    def segment(self, index: int) -> Any:
        """One segment's bytes, for any `from_dlpack`. Only allocated blocks may be touched.

        >>> import kvcached, numpy
        >>> with kvcached.Tenant(device="cpu") as tenant:
        ...     numpy.from_dlpack(tenant.block_pool(100, 4096, segments=32).segment(31)).shape
        (409600,)
        """
        if not 0 <= index < self.segments:
            raise Misuse(f"There is no segment {index}: this pool has {self.segments}.")
        return self._region.view(*self._geometry.extents(0, self.num_blocks)[index])

    @property
    def spare_bytes(self) -> int:
        return len(self._free) * self._geometry.block_bytes

    def _trim(self) -> None:
        """Give up every chunk that has no allocated block."""
        # A pool that is growing has nothing to spare.
        if not self._free or not self._resizing.acquire(blocking=False):
            return
        try:
            with self._lock:
                starts = [start for start, _ in self._chunks]
                used = {bisect_right(starts, block) - 1 for block in self._live}
                empty = [chunk for index, chunk in enumerate(self._chunks) if index not in used]
                self._chunks = [self._chunks[index] for index in sorted(used)]
                # Low ids go first from now on, so that the high chunks drain.
                self._free = sorted(self._backed_ids() - self._live, reverse=True)
            for start, end in empty:
                self._backed.remove(start, end)
            if empty:
                self._region.release([e for chunk in empty for e in self._geometry.extents(*chunk)])
        finally:
            self._resizing.release()

    def _close(self) -> None:
        with self._lock:
            self._free, self._live, self._chunks = [], set(), []
            super()._close()

    def _forked(self) -> None:
        super()._forked()
        self._lock, self._resizing = threading.Lock(), threading.Lock()
        self._free, self._live, self._chunks = [], set(), []

    def _backed_ids(self) -> set[int]:
        return {block for chunk in self._chunks for block in range(*chunk)}

    def _undo_free(self, ids: list[int]) -> int:
        """Checking before freeing would double the cost of every correct call."""
        self._live = self._backed_ids().difference(self._free)
        seen: set[int] = set()
        for block in ids:
            if block in seen or block not in self._live:
                break
            seen.add(block)
        return block

    def _alloc_slowly(self, count: int, timeout: float | None) -> list[int]:
        _ = self._region.sparse
        check_timeout(timeout)
        if count < 0:
            raise Misuse(f"Cannot allocate {count} blocks.")
        timeout = self._account.member.timeout if timeout is None else timeout
        deadline = time.monotonic() + timeout
        if count:
            if not self._resizing.acquire(timeout=max(deadline - time.monotonic(), 0.1)):
                raise OutOfMemory(f"Another thread waits too. {self._account.member.holders()}")
            try:
                if (short := count - len(self._free)) > 0:
                    self._grow(short, count, max(0.0, deadline - time.monotonic()))
            finally:
                self._resizing.release()
            # Another thread may take them first, and then this one comes back for more.
            return self.alloc(count, max(0.0, deadline - time.monotonic()))
        return []

    def _grow(self, short: int, count: int, timeout: float) -> None:
        if len(self._live) + count > self.num_blocks:
            raise OutOfMemory(
                f"The pool has {self.num_blocks} blocks and {len(self._live)} are allocated, so "
                f"{count} more cannot be. Free some, or make the pool larger: that costs nothing."
            )
        step = self._sizes.step(len(self._live) + count)
        wanted = short + -short % step
        if not self._account.within_reach(self._geometry.bytes_for(wanted + self._sizes.smallest)):
            wanted = self._sizes.whole(short)
        chunks = []
        for low, high in self._backed.gaps(0, self.num_blocks):
            high = min(high, low + wanted)
            chunks += [(start, min(start + step, high)) for start in range(low, high, step)]
            wanted -= high - low
        extents = [extent for chunk in chunks for extent in self._geometry.extents(*chunk)]
        self._region.commit(extents, timeout, as_a_whole=True)
        with self._lock:
            _ = self._region.sparse
            for chunk in chunks:
                self._backed.add(*chunk)
            self._chunks = sorted(self._chunks + chunks)
            self._free[:0] = [block for chunk in chunks for block in range(*chunk)][::-1]
