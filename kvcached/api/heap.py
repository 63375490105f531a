"""malloc and free on a tenant's memory, for frameworks that take an allocator."""

import gc
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from kvcached.api.owner import MemoryOwner
from kvcached.errors import OutOfMemory
from kvcached.memory.intervals import Intervals

if TYPE_CHECKING:
    from kvcached.api.tenant import Tenant

ALIGNMENT = 512


class Heap(MemoryOwner):
    """Sits under a framework's caching pool, which has `cached()` bytes to `drop()` when asked."""

    def __init__(
        self, tenant: "Tenant", cached: Callable[[], int], drop: Callable[[], object]
    ) -> None:
        self._cached, self._drop = cached, drop
        # Addresses cost nothing, and with this many a gap is as good as always to be found.
        self._size = 4 * tenant._account.device.total_bytes
        self._taken = Intervals()
        self._sizes: dict[int, int] = {}
        self._freed: SimpleQueue[int] = SimpleQueue()
        self._lock = threading.Lock()
        super().__init__(tenant, self._size, "heap")
        self._address = self._region.sparse.reservation.address
        # Pointers are views that nothing counts, so this one stands for them all.
        self._view = self._region.view(0, self._size)

    def malloc(self, size: int) -> int:
        if not self._freed.empty():
            with self._account.between_captures(wait=False) as possible:
                if possible:
                    self._release_freed()
        size += -size % ALIGNMENT
        if not self._account.within_reach(size):
            gc.collect()  # CuPy does this, to free arrays in cycles, only after CUDA's own error.
        with self._lock:
            gaps = self._taken.gaps(0, self._size)
            if (offset := next((low for low, high in gaps if high - low >= size), None)) is None:
                raise OutOfMemory(f"{size} bytes are more than the device has.")
            self._taken.add(offset, offset + size)
        try:
            self._region.commit([(offset, size)], None, as_a_whole=True)
        except BaseException:
            with self._lock:
                self._taken.remove(offset, offset + size)
            raise
        self._sizes[offset] = size
        return self._address + offset

    def free(self, address: int) -> None:
        """Takes no lock, since the garbage collector calls it. The work is done later."""
        self._freed.put(address - self._address)

    @property
    def spare_bytes(self) -> int:
        return self._cached()

    def _trim(self) -> None:
        self._drop()
        self._release_freed()

    def _release_freed(self) -> None:
        extents = []
        try:
            while True:
                offset = self._freed.get_nowait()
                extents.append((offset, self._sizes.pop(offset)))
        except Empty:
            pass
        if extents:
            self._region.release(extents)
            with self._lock:
                for offset, size in extents:
                    self._taken.remove(offset, offset + size)
