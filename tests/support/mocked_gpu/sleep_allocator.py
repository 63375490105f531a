"""A stand-in for vLLM's `CuMemAllocator`, which holds the weights when sleep mode is on."""

from contextlib import contextmanager
from dataclasses import dataclass

from vllm.device_allocator import DEFERRABLE_TAGS

from .allocator import whole_granules


@dataclass(eq=False)
class Allocation:
    tag: str
    size: int
    asleep: bool = False


class SleepAllocator:
    """Gives device memory up and takes it back. Tensors keep their contents at either level.

    As with the real one, torch's statistics go on counting memory that is asleep.
    """

    def __init__(self, gpu):
        self._runtime = gpu.runtime
        self._torch = gpu.allocator
        self._allocations = []
        self.current_tag = None
        self.pointer_to_data = {}

    @contextmanager
    def use_memory_pool(self, tag=None):
        outer, self.current_tag = self.current_tag, tag or "default"
        try:
            yield
        finally:
            self.current_tag = outer

    @contextmanager
    def cudagraph_pool(self):
        yield (0, 2)

    def allocate(self, size):
        """Returns a function that frees it."""
        allocation = Allocation(self.current_tag, whole_granules(size))
        self._torch.allocate(allocation.size)
        if self.current_tag:
            self._allocations.append(allocation)
        return lambda: self._free(allocation)

    def sleep(self, offload_tags=None, discardable=()):
        self.discard([allocation.tag for allocation in self._allocations])
        self._torch.empty_cache()

    def discard(self, tags):
        for allocation in self._allocations:
            if allocation.tag in tags and not allocation.asleep:
                self._runtime.give_back(allocation.size)
                allocation.asleep = True

    def wake_up(self, tags=None):
        self._torch.empty_cache()
        for allocation in self._allocations:
            wanted = tags is None or allocation.tag in tags or allocation.tag not in DEFERRABLE_TAGS
            if allocation.asleep and wanted:
                if not self._runtime.take(allocation.size):
                    raise RuntimeError(f"CUDA Error: out of memory, waking {allocation.tag}")
                allocation.asleep = False

    def get_current_usage(self):
        return sum(allocation.size for allocation in self._allocations)

    def release_pools(self):
        pass

    def _free(self, allocation):
        self._torch.free(allocation.size)
        if allocation.asleep:
            self._torch.reserved -= allocation.size
        if allocation.tag:
            self._allocations.remove(allocation)
