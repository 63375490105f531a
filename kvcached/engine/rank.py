"""One worker's KV memory and its row in the ledger. Knows nothing of vLLM or torch."""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from kvcached.engine.bell import Cord, Invitation
from kvcached.engine.messages import Grow, Order, Report, Shrink, Usage, Welcome
from kvcached.errors import OutOfMemory
from kvcached.memory.backing import Backing
from kvcached.memory.device import Device
from kvcached.memory.geometry import Geometry, Segment
from kvcached.settings import Settings
from kvcached.sharing.histogram import Histogram
from kvcached.sharing.member import Member

logger = logging.getLogger(__name__)

BACK_OFF = 0.5
"""Seconds before trying again, after the device has refused memory that the ledger granted."""
_MEASURE_EVERY = 0.1
_HEAD_START = 0.0005
"""Seconds for the mapper to begin its wait for the device, lest it wait for the next step too."""


class Rank:
    """Until `attach`, the worker moves memory itself and waits for it. After that the scheduler
    gives orders through `exchange`, which never waits."""

    def __init__(self, device: Device, settings: Settings, default_name: str, engine: str) -> None:
        self.member = Member(device, settings, default_name, engine, self._refresh, self._notify)
        self._timeout = settings.wait_timeout
        self._lock = threading.RLock()
        self._backing: Backing | None = None
        self._measure_fixed: Callable[[], int] = lambda: 0
        self._measured_at = 0.0
        self._smallest = 0
        self._bell: Cord | None = None
        self._usage: Usage | None = None
        self._reported: Report | None = None
        self._refused = False
        self._retry_at = 0.0
        self._map_error = ""
        self._suspended: list[int] = []
        self._state: str | None = "starting"
        self._owing_since: float | None = None
        self._map_seconds, self._reclaim_seconds = Histogram(), Histogram()
        self.member.start()

    @property
    def backing(self) -> Backing:
        assert self._backing is not None
        return self._backing

    @property
    def backed_bytes(self) -> int:
        return self._backing.reservation.backed_bytes if self._backing else 0

    def watch_device(self, measure_fixed: Callable[[], int]) -> None:
        """Call once the process has its context. `measure_fixed` runs on another thread."""
        self._measure_fixed = measure_fixed
        self.member.can_ask_device = True

    def set_state(self, state: str | None) -> None:
        """Show `state` in the ledger, or with None what the scheduler says."""
        with self._lock:
            self._state = state
            self.measure()

    def measure(self) -> None:
        """Record the fixed bytes in use now. Until then, new ones count as an outsider's."""
        with self._lock:
            self._measured_at = -math.inf
            self._refresh()

    def reserve(self, segments: tuple[Segment, ...], capacity: int) -> Geometry:
        backend = self.member.device.backend
        geometry = Geometry(segments, capacity, backend.granule)
        self._smallest = geometry.smallest_chunk
        # Most of a verdict's figures are the same as last time.
        self._blocks_within = functools.lru_cache(16)(geometry.blocks_within)
        with self._lock:
            self._backing = Backing(backend, geometry, self.member.wakeup, self._map_seconds.add)
        return geometry

    def view(self, offset: int, size: int) -> Any:
        return self.backing.reservation.view(offset, size)

    def back(self, blocks: int) -> None:
        """Claim and back at least the ids below `blocks`, or after `suspend` all that was there."""
        backing, geometry = self.backing, self.backing.geometry
        ends = sorted({self._smallest, blocks, *self._suspended})
        ends = [end for end in ends if end >= self._smallest and end > backing.planned]
        if not ends:
            return
        deadline = time.monotonic() + self._timeout
        while True:
            self.member.claim_base(geometry.bytes_for(ends[-1]))
            with self._lock:
                if self.member.cover(geometry.bytes_for(ends[-1])):
                    backing.grow(end for end in ends if end > backing.planned)
            self._finish()
            with self._lock:
                if backing.ready >= ends[-1]:
                    self._suspended = []
                    return
                error = backing.error
                backing.shrink(backing.ready)
            if time.monotonic() > deadline:
                raise OutOfMemory(f"The device refuses memory: {error}. {self.member.holders()}")
            time.sleep(BACK_OFF)

    def suspend(self, *, remember: bool) -> None:
        """Release everything, the null block too. The smallest chunk stays claimed."""
        with self._lock:
            if remember and self.backing.ends:
                self._suspended = list(self.backing.ends)
            self.backing.shrink(0)
        self._finish()
        self.member.update(base=self.backing.geometry.bytes_for(self._smallest))

    def welcome(self) -> Welcome:
        row, geometry = self.member.row, self.backing.geometry
        return Welcome(row.id, row.name, geometry.smallest_chunk, geometry.block_bytes)

    def attach(self, smallest_chunk: int, capacity: int) -> None:
        """Take the sizes that all ranks have in common."""
        self._smallest = smallest_chunk
        self.member.check()
        self.member.update(capacity=self.backing.geometry.bytes_for(capacity))
        self.back(smallest_chunk)
        self.member.await_verdict()

    def connect(self, invitation: Invitation) -> str:
        """Connect to the scheduler's bell, unless connected already. Returns why not, if not."""
        try:
            self._bell = self._bell or Cord(invitation)
        except OSError as error:
            return str(error)
        return ""

    def exchange(self, usage: Usage, order: Order) -> Report:
        """Carry out `order`, whose moves the worker has queued on the device already."""
        with self._lock:
            if self._usage is None:
                self._state = None
            self._usage = usage
            backing, geometry = self.backing, self.backing.geometry
            if isinstance(order, Shrink):
                self._refused = False
                backing.shrink(order.end)
                backing.wait(_HEAD_START)
            elif isinstance(order, Grow):
                claim = max(backing.peak_bytes, geometry.bytes_for(order.ends[-1]))
                self._refused = not self.member.cover(claim)
                if not self._refused:
                    backing.grow(order.ends)
            demand, wanted = usage.demand, usage.wanted
            if (most := usage.brief_for(self.member.row.id).most) is not None:
                # The largest request keeps its turn on every device, so the oldest always runs.
                most = max(most, usage.need)
                demand, wanted = min(demand, most), min(wanted, most)
            self._refresh(
                live=(usage.live - 1) * geometry.block_bytes,
                cached=usage.cached * geometry.block_bytes,
                base=geometry.bytes_for(self._smallest),
                need=geometry.bytes_for(usage.need),
                demand=geometry.bytes_for(demand),
                usual=geometry.bytes_for(usage.usual),
                wanted=geometry.bytes_for(wanted),
                cache=tuple((at, blocks * geometry.block_bytes) for at, blocks in usage.cache),
                # While it waits for fixed bytes, the row's turn is that wait's.
                **({} if self._state else {"since": usage.since}),
            )
            self._reported = self._report(with_holders=usage.short)
            return self._reported

    def close(self) -> None:
        with self._lock:
            backing, self._backing = self._backing, None
            if self._bell:
                self._bell.close()
            self._bell = None
        if backing:
            backing.shrink(0)
            backing.wait(self._timeout)
        self.member.close()

    def _finish(self) -> None:
        if not self.backing.wait(self._timeout):
            raise OutOfMemory(f"The device has not mapped memory in {self._timeout:g} s.")
        self._refresh()

    def _refresh(self, **fields: Any) -> None:
        """Bring the row up to date with what the mapper has done."""
        with self._lock:
            now = time.monotonic()
            if now >= self._measured_at + _MEASURE_EVERY and not fields:
                self._measured_at, fields["fixed_resident"] = now, self._measure_fixed()
            if backing := self._backing:
                had_failed = bool(backing.error)
                backing.poll()
                if backing.error and not had_failed:
                    if backing.error != self._map_error:
                        logger.warning("kvcached cannot grow for now: %s", backing.error)
                    self._retry_at, self._map_error = now + BACK_OFF, backing.error
                self.member.cover(backing.peak_bytes)
                self._time_reclaim(now)
            if usage := self._usage:
                if not (backing and backing.busy):
                    fields["applied"] = usage.brief_for(self.member.row.id).applied
                fields["metrics"] = {
                    "map": self._map_seconds.snapshot(),
                    "reclaim": self._reclaim_seconds.snapshot(),
                    "starved": usage.starved_seconds,
                }
            state = self._state or (usage.state if usage else "starting")
            self.member.update(state=state, used=self.backed_bytes, **fields)

    def _time_reclaim(self, now: float) -> None:
        if self.backing.peak_bytes > self.member.verdict.target:
            if self._owing_since is None and self._usage:
                self._owing_since = now
        elif self._owing_since is not None:
            self._reclaim_seconds.add(now - self._owing_since)
            self._owing_since = None

    def _notify(self) -> None:
        with self._lock:
            if self._bell and self._backing:
                self._time_reclaim(time.monotonic())
                if (report := self._report()) != self._reported:
                    self._reported = report
                    self._bell.ring()

    def _report(self, with_holders: bool = False) -> Report:
        backing, verdict = self.backing, self.member.verdict
        blocks = self._blocks_within
        held, target = blocks(verdict.held), blocks(verdict.target)
        backing_off = time.monotonic() < self._retry_at
        if backing_off:
            held, target = min(held, backing.ready), min(target, backing.ready)
        if self._suspended:
            held = target = self._suspended[-1]
        holders = ""
        if with_holders:
            holders = self.member.holders()
            if backing_off:
                holders += f" The device refuses memory: {self._map_error}."
        return Report(
            ready=backing.ready,
            failed=self._refused or bool(backing.error),
            held=held,
            target=target,
            keep=blocks(verdict.keep),
            wish_denied=verdict.wish_denied or backing_off,
            # The first failure may be a passing one, and costs no request its place.
            demand_denied=verdict.demand_denied,
            reach=blocks(verdict.reach),
            bound=blocks(verdict.bound),
            usable=blocks(verdict.usable),
            command=verdict.command,
            trim=verdict.trim,
            alone=verdict.alone,
            holders=holders,
        )
