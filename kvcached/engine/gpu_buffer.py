"""Our reservation, in the shape of the buffer that vLLM's ExtensibleKVCache drives."""

from collections.abc import Sequence

import torch

from kvcached.engine.rank import Rank


class GpuBuffer:
    """While vLLM warms up, what it commits is backed. Once `serving` is set, what it commits is
    only the size of the views: the scheduler decides what is backed."""

    def __init__(self, rank: Rank, device: torch.device) -> None:
        self.device = device
        self.serving = False
        self._rank = rank
        self._geometry = rank.backing.geometry
        self._blocks = 0

    @property
    def granularity(self) -> int:
        return self._geometry.granule

    @property
    def physical_bytes(self) -> int:
        return self._rank.backed_bytes

    def full_view(self) -> torch.Tensor:
        return torch.from_dlpack(self._rank.view(0, self._geometry.size))

    def segment_view(self, index: int) -> torch.Tensor:
        offset, stride = self._geometry.segments[index]
        return torch.from_dlpack(self._rank.view(offset, self._blocks * stride))

    def resize_segments_(self, sizes: Sequence[int], zero_new: bool = True) -> None:
        self._blocks = sizes[0] // self._geometry.segments[0].stride
        self._rank.back(1 if self.serving else self._blocks)

    def release_physical(self) -> None:
        self._rank.suspend(remember=self.serving)

    def free(self) -> None:
        """Nothing to do here: the worker closes its rank right after."""
