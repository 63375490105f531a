"""The memory behind a stack of chunks, mapped and unmapped off the caller's thread."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kvcached.memory import _native
from kvcached.memory.geometry import Geometry


class _Change(NamedTuple):
    job: _native.Job
    start: int
    end: int


class Backing:
    """Backs the block ids below a count that moves up and down. Not thread-safe.

    `notify` is an eventfd that turns readable when `poll` has something to find.
    """

    def __init__(
        self,
        backend: _native.Backend,
        geometry: Geometry,
        notify: int,
        on_mapped: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self.geometry = geometry
        self.reservation = _native.Reservation(backend, geometry.size)
        self._mapper = _native.Mapper(self.reservation, notify)
        self._on_mapped = on_mapped
        self._changes: deque[_Change] = deque()
        self._last_growth: _native.Job | None = None
        self.ends: list[int] = []
        """Where each chunk ends, once all changes have been made."""
        self.ready = 0
        """Ids below this are backed and zeroed, and no queued change takes them away."""
        self.error = ""
        """Why growth stopped short of `planned`. The next `shrink` clears it."""

    @property
    def planned(self) -> int:
        return self.ends[-1] if self.ends else 0

    @property
    def busy(self) -> bool:
        return bool(self._changes)

    @property
    def peak_bytes(self) -> int:
        """The most that is or will be mapped, given the changes under way."""
        return self.geometry.bytes_for(self._peak)

    @property
    def _peak(self) -> int:
        return max(self.planned, self._changes[0].start if self._changes else 0)

    def grow(self, ends: Iterable[int]) -> None:
        """Back one more chunk up to each of `ends`. After a failure, the rest are left out."""
        for end in ends:
            start = self.planned
            self.ends.append(end)
            # After a shrink, the granule that this chunk shares with the last still has old blocks.
            holes, stale = self.geometry.granules(start, end), self.geometry.slack(start)
            self._last_growth = self._mapper.back(holes, stale, after=self._last_growth)
            self._changes.append(_Change(self._last_growth, start, end))

    def shrink(self, end: int) -> None:
        """Release the chunks above `end`, once the device has done the work queued so far.

        `end` is where a chunk ends, and no higher than `ready`.
        """
        job = self._mapper.release(self.geometry.granules(end, self._peak))
        # This job ends last and undoes the rest, so it stands for all changes that are under way.
        self._changes = deque([_Change(job, self._peak, end)])
        self.ends = [kept for kept in self.ends if kept <= end]
        self.ready = end
        self._last_growth, self.error = None, ""

    def poll(self) -> None:
        """Take note of the changes that have ended. Raises DeviceError if the device is lost."""
        while self._changes and self._changes[0].job.done:
            job, start, end = self._changes[0]
            if end <= start:
                if job.error:
                    raise _native.DeviceError(job.error)
            elif job.error:
                self.error = job.error
            else:
                self.ready = end
                self._on_mapped(job.seconds)
            self._changes.popleft()

    def wait(self, seconds: float) -> bool:
        """Wait for all changes to end, without taking note of them. Any thread may call this."""
        changes = list(self._changes)
        return not changes or changes[-1].job.wait(seconds)
