"""Where chunks begin and end."""

from bisect import bisect_left, bisect_right

FOOTPRINT_PER_CHUNK = 10
"""A chunk is at most this fraction of what is in use or asked for."""
CAPACITY_PER_CHUNK = 80
"""Nor more than this fraction of the capacity, since a chunk can only be given up whole."""
LEAP = 4
"""But one growth may always be made in this many chunks, of up to this many smallest ones."""
ALONE_STACK_PER_CHUNK = 2
ALONE_ROOM_PER_CHUNK = 32, 8
"""With no neighbour to want a little back, a chunk is this fraction of those below it, and between
these fractions of the room."""
ALONE_LEAP = 40
"""But a small tenant's is no more than this many smallest ones, or a limit would take it all."""


class Chunks:
    """A stack of chunks that covers the block ids below `end`.

    A driver call costs about the same whatever its size, so chunks grow with the footprint. It also
    holds up the engine's kernels for about as long as it takes, so they grow faster when alone.
    """

    def __init__(self, smallest: int, capacity: int) -> None:
        self.smallest = smallest
        self._largest = max(smallest, capacity // CAPACITY_PER_CHUNK)
        self._ends = [smallest]
        self.room_alone = 0
        """Blocks that the tenant may use, while it has the device to itself. Otherwise 0."""

    @property
    def end(self) -> int:
        return self._ends[-1]

    def step(self, footprint: int) -> int:
        """Blocks in one chunk, for a tenant that uses or asks for `footprint` blocks."""
        return self._size(min(footprint // FOOTPRINT_PER_CHUNK, self._largest))

    def goal(self, blocks: int) -> int:
        """What to ask for, to have room for `blocks`. When alone, that is whole chunks, or a demand
        that creeps up would be met with a string of remainders."""
        if not self.room_alone:
            return self.whole(blocks)
        end = self.end
        while end < blocks:
            end += self._step_alone(end)
        return end

    def whole(self, blocks: int) -> int:
        """Round up to whole smallest chunks."""
        return blocks + -blocks % self.smallest

    def push(self, end: int, *, contended: bool) -> list[int]:
        """Add chunks up to `end`, and return their ends.

        Under contention they taper off, so that a small part of the top can be given back cheaply.
        """
        # A request is waiting for a leap from a small size, and smallest chunks would be slow.
        leap = min((end - self.end) // LEAP // self.smallest, LEAP) * self.smallest
        step, first = max(self.step(end), leap), len(self._ends)
        while (left := end - self.end) > 0:
            half = max(1, left // 2 // self.smallest) * self.smallest
            size = max(leap, self._step_alone(self.end)) if self.room_alone else step
            size = min(size, half) if contended else size
            # A remainder too small for a chunk of its own joins this one.
            self._ends.append(end if left - size < self.smallest else self.end + size)
        return self._ends[first:]

    def pop(self, end: int) -> None:
        """Drop the chunks that reach past `end`, except the first."""
        del self._ends[max(1, bisect_right(self._ends, end)) :]

    def at_most(self, blocks: int) -> int:
        """The highest chunk end up to `blocks`, or else the first."""
        return self._ends[max(0, bisect_right(self._ends, blocks) - 1)]

    def at_least(self, blocks: int) -> int:
        """The lowest chunk end from `blocks` on, or else the last."""
        return self._ends[min(len(self._ends) - 1, bisect_left(self._ends, blocks))]

    def _step_alone(self, start: int) -> int:
        least, most = (self.room_alone // share for share in ALONE_ROOM_PER_CHUNK)
        least = min(least, ALONE_LEAP * self.smallest)
        return self._size(max(least, min(start // ALONE_STACK_PER_CHUNK, most)))

    def _size(self, blocks: int) -> int:
        return max(1, blocks // self.smallest) * self.smallest
