"""Which bytes of a reservation a block id names."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

Extent = tuple[int, int]
"""An offset and a size, in bytes."""


class Segment(NamedTuple):
    """All blocks of one layer: block `b` starts at `offset + b * stride`."""

    offset: int
    stride: int


@dataclass(frozen=True)
class Geometry:
    """A block need not divide a granule, or fit in one.

    Backed blocks are always the ids below some count, so a granule that two chunks share belongs
    to the lower one, which is backed first and released last.
    """

    segments: tuple[Segment, ...]
    capacity: int
    granule: int

    def __post_init__(self) -> None:
        end = 0
        for offset, stride in self.segments:
            if offset < end or offset % self.granule:
                raise ValueError(f"the segment at {offset} overlaps another or splits a granule")
            end = offset + self.capacity * stride

    @classmethod
    def packed(cls, strides: Sequence[int], capacity: int, granule: int) -> "Geometry":
        """Segments one after another, each starting on a granule."""
        sizes = [capacity * stride + -capacity * stride % granule for stride in strides]
        offsets = accumulate(sizes[:-1], initial=0)
        return cls(tuple(map(Segment, offsets, strides)), capacity, granule)

    @cached_property
    def size(self) -> int:
        """Bytes of address space."""
        offset, stride = self.segments[-1]
        return offset + self._round_up(self.capacity * stride)

    @cached_property
    def block_bytes(self) -> int:
        return sum(stride for _, stride in self.segments)

    @cached_property
    def smallest_chunk(self) -> int:
        """Blocks in the fewest granules that hold the null block and one more."""
        return self.blocks_within(self.bytes_for(2))

    def bytes_for(self, blocks: int) -> int:
        """Memory behind the first `blocks` ids."""
        return sum(n * self._round_up(blocks * stride) for stride, n in self._strides.items())

    def blocks_within(self, size: int) -> int:
        """The most ids that `size` bytes can back."""
        most = min(self.capacity, size // self.block_bytes)
        if self.bytes_for(most) <= size:
            return max(0, most)
        # Rounding up to granules costs each segment less than one.
        fewest = max(0, min(most, (size - len(self.segments) * self.granule) // self.block_bytes))
        return max(0, bisect_right(range(most), size, fewest, key=self.bytes_for) - 1)

    def extents(self, start: int, end: int) -> list[Extent]:
        """The bytes of the ids from `start` up to `end`."""
        return [(at + start * stride, (end - start) * stride) for at, stride in self.segments]

    def granules(self, start: int, end: int) -> list[Extent]:
        """The granules that ids below `end` need and ids below `start` do not."""
        bounds = (
            (offset + self._round_up(start * stride), offset + self._round_up(end * stride))
            for offset, stride in self.segments
        )
        return [(low, high - low) for low, high in bounds if high > low]

    def slack(self, blocks: int) -> list[Extent]:
        """The bytes that are backed along with the first `blocks` ids but belong to later ones."""
        return [
            (offset + blocks * stride, extra)
            for offset, stride in self.segments
            if (extra := -blocks * stride % self.granule)
        ]

    @cached_property
    def _strides(self) -> Counter[int]:
        return Counter(stride for _, stride in self.segments)

    def _round_up(self, size: int) -> int:
        return size + -size % self.granule
