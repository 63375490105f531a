"""A reservation in which any bytes can be committed, for owners whose data must not move."""

from itertools import pairwise
from typing import NamedTuple

from kvcached.memory import _native
from kvcached.memory.geometry import Extent
from kvcached.memory.intervals import Intervals

SMALLEST_PAGE = 1 << 16
"""The host's granule is so small that a mapping for each would cost more than it saves."""


def page_size(backend: _native.Backend) -> int:
    return max(backend.granule, SMALLEST_PAGE)


class Commit(NamedTuple):
    """What committing some extents takes."""

    new: list[Extent]
    holes: list[Extent]
    stale: list[Extent]

    @property
    def size(self) -> int:
        return sum(size for _, size in self.holes)


class Sparse:
    """A page is backed while any committed byte lies in it. Not thread-safe."""

    def __init__(self, backend: _native.Backend, size: int, notify: int) -> None:
        self.page = page_size(backend)
        self.reservation = _native.Reservation(backend, size + -size % self.page)
        self.committed = Intervals()
        self._backed = Intervals()
        self._mapper = _native.Mapper(self.reservation, notify)

    def plan(self, extents: list[Extent], *, as_a_whole: bool) -> Commit:
        """A mapping cannot be released in part, so each page gets its own, unless the caller
        promises to release each extent `as_a_whole`. The extents do not overlap."""
        plan, page, fresh = Commit([], [], []), self.page, Intervals()
        for offset, size in extents:
            end = offset + size
            unbacked = self._backed.gaps(offset - offset % page, end + -end % page)
            for low, high in [hole for gap in unbacked for hole in fresh.gaps(*gap)]:
                fresh.add(low, high)
                # The first and last page may come to be shared with a neighbouring extent.
                cuts = {low, high, low + page * (low < offset), high - page * (high > end)}
                edges = sorted(cuts) if as_a_whole else range(low, high + 1, page)
                plan.holes.extend((a, b - a) for a, b in pairwise(edges))
            for low, high in self.committed.gaps(offset, end):
                plan.new.append((low, high - low))
                plan.stale.extend((a, b - a) for a, b in fresh.gaps(low, high))
        return plan

    def commit(self, plan: Commit) -> None:
        """Back and zero what is new. Raises DeviceError, and then has changed nothing."""
        job = self._mapper.back(plan.holes, plan.stale)
        try:
            _finish(job)
        finally:
            # Also after a KeyboardInterrupt, which cannot stop the job.
            if job.done and not job.error:
                for offset, size in plan.new:
                    self.committed.add(offset, offset + size)
                for offset, size in plan.holes:
                    self._backed.add(offset, offset + size)

    def release(self, extents: list[Extent]) -> None:
        """Wait for the work queued on the device, and give up the pages that fall empty."""
        page, empty = self.page, []
        for offset, size in extents:
            end = offset + size
            self.committed.remove(offset, end)
            for low, high in self.committed.gaps(offset - offset % page, end + -end % page):
                low, high = low + -low % page, high - high % page
                if low < high:
                    self._backed.remove(low, high)
                    empty.append((low, high - low))
        _finish(self._mapper.release(empty))

    def close(self) -> None:
        """Release everything, unless a view still points here: the last one to go then does."""
        if not self.reservation.views:
            self.release([(0, self.reservation.size)])


def _finish(job: _native.Job) -> None:
    # With no time limit: a release waits for the caller's own kernels, however long they run.
    job.wait(1e9)
    if job.error:
        raise _native.DeviceError(job.error)
