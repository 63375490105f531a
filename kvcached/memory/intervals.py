"""A set of integers, kept as ranges."""

from bisect import bisect_left, bisect_right


class Intervals:
    """Ranges are `(start, end)`, the end excluded."""

    def __init__(self) -> None:
        self._edges: list[int] = []

    def add(self, start: int, end: int) -> None:
        self._set(start, end, 0)

    def remove(self, start: int, end: int) -> None:
        self._set(start, end, 1)

    def gaps(self, start: int, end: int) -> list[tuple[int, int]]:
        """The parts of this range that are not in the set."""
        low, high = bisect_right(self._edges, start), bisect_left(self._edges, end)
        edges = [start, *self._edges[low:high], end][low % 2 :]
        return [gap for gap in zip(edges[::2], edges[1::2], strict=False) if gap[0] < gap[1]]

    def _set(self, start: int, end: int, inside: int) -> None:
        # An even number of edges lies below a point that is outside the set.
        if start < end:
            low, high = bisect_left(self._edges, start), bisect_right(self._edges, end)
            self._edges[low:high] = [start] * (low % 2 == inside) + [end] * (high % 2 == inside)
