"""The books of torch's caching allocator, kept against the fake device. No bytes stand behind."""

from collections import defaultdict

from ..fake_driver import GRANULE


def whole_granules(size):
    return -(-size // GRANULE) * GRANULE


class CachingAllocator:
    """Freed memory stays reserved until `empty_cache`. There is no fragmentation."""

    def __init__(self, runtime):
        self._runtime = runtime
        self.fraction = 1.0
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0

    def allocate(self, size):
        growth = whole_granules(self.allocated + size) - self.reserved
        if growth > 0:
            cap = int(self.fraction * self._runtime.driver.capacity)
            if self.reserved + growth > cap or not self._runtime.take(growth):
                self._out_of_memory(size, cap)
            self.reserved += growth
        self.allocated += size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def free(self, size):
        self.allocated -= size

    def empty_cache(self):
        if unused := self.reserved - whole_granules(self.allocated):
            self._runtime.give_back(unused)
            self.reserved -= unused

    def reset_peaks(self):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def stats(self):
        figures = {
            "allocated_bytes.all.current": self.allocated,
            "allocated_bytes.all.peak": self.peak_allocated,
            "reserved_bytes.all.current": self.reserved,
            "reserved_bytes.all.peak": self.peak_reserved,
        }
        return defaultdict(int, figures)

    def _out_of_memory(self, size, cap):
        import torch

        free, _ = self._runtime.memory_info()
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {size} bytes with {free} free on the device, "
            f"{self.reserved} reserved by torch and {cap} allowed."
        )
