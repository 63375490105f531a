"""One tenant's dealings with its neighbours' rows: reading them, claiming, and ringing."""

import time

from kvcached.memory.device import Device
from kvcached.sharing import policy
from kvcached.sharing.folder import Folder
from kvcached.sharing.ledger import Entry, Reader, Snapshot, ring
from kvcached.sharing.outsiders import Outsiders
from kvcached.sharing.row import Row

REST_PER_NEIGHBOUR = 0.025
"""Seconds for which a tenant that wants nothing may leave the rows unread, unless it is rung. If
all read all rows at a fixed rate, the work would grow with the square of their number."""


class Clerk:
    """Belongs to the member's thread. Others may read `snapshot` and `outsiders`."""

    def __init__(self, folder: Folder, device: Device, entry: Entry, row: Row) -> None:
        self.entry = entry
        self.snapshot = Snapshot()
        self.outsiders = Outsiders()
        self._folder, self._device = folder, device
        self._reader = Reader(folder, device.key, skip=row)
        self._announced = row
        self._rest_until = 0.0
        self._free: int | None = None
        self._spare = 0

    def read(self, row: Row, *, ask_device: bool) -> None:
        self._rest_until = 0.0
        self.snapshot = self._reader.read()
        if ask_device:
            total, self._free = self._device.total_bytes, self._device.free_bytes()
            self.outsiders.measure([row, *self.snapshot.rows], total, self._free, time.monotonic())
        else:
            self.outsiders.adopt(self.snapshot.rows)

    def claim(self, row: Row, plan: policy.Plan, *, kv_too: bool) -> tuple[int, int]:
        """The fixed and KV bytes to hold from now on. The caller publishes them, come what may."""
        goal = min(plan.targets[row.id], max(row.wanted, row.base))
        fixed, held = min(row.fixed, row.fixed_wanted), min(row.held, goal)
        claim = row
        if row.id in plan.admitted:
            claim = row.but(fixed=row.fixed_wanted)
            if self.unclaimed(claim, for_kv=False) < 0:
                return fixed, held
        elif goal > row.held and kv_too:
            claim = row.but(held=min(goal, row.held + self.unclaimed(row)))
        if claim.fixed <= row.fixed and claim.held <= row.held:
            return fixed, held
        self.entry.publish(claim)
        self.read(row, ask_device=self._free is not None)
        if self.unclaimed(claim, for_kv=claim.held > row.held) < 0:
            return fixed, held
        return min(claim.fixed, row.fixed_wanted), min(claim.held, goal)

    def unclaimed(self, row: Row, *, for_kv: bool = True) -> int:
        if self.snapshot.unreadable:
            return -1
        rows = [row, *self.snapshot.rows]
        room = policy.device_room(rows, self.outsiders.at_most)
        return int(min(room, policy.budget(rows)) if for_kv else room) - sum(r.held for r in rows)

    def announce(self, row: Row, plan: policy.Plan, *, remind: bool) -> None:
        """Ring those whom a change of `row` concerns, and with `remind` any who owe us memory."""
        before, self._announced = self._announced, row
        changed, waiting = row != before, plan.targets[row.id] > row.held
        self._spare = self.unclaimed(row, for_kv=False)
        for other in self.snapshot.rows if changed or (remind and waiting) else ():
            target = plan.targets.get(other.id, other.held)
            can_grow = self._spare > 0 and (target > other.held or other.id in plan.admitted)
            # A lower floor lets every neighbour take larger requests.
            if target < other.held or (changed and can_grow) or row.guaranteed < before.guaranteed:
                ring(self._folder, other)
        content = (
            max(row.wanted, row.base) <= row.held == plan.targets[row.id]
            and row.fixed == row.fixed_wanted
            and self.outsiders.at_most == self.outsiders.lasting
        )
        if content:
            self._rest_until = time.monotonic() + REST_PER_NEIGHBOUR * len(self.snapshot.rows)

    def may_rest(self, row: Row) -> bool:
        if time.monotonic() >= self._rest_until or row != self._announced or self._free is None:
            return False
        # Outsiders ring no bell.
        return self._free - self._device.free_bytes() <= self._spare

    def leave(self) -> None:
        self.entry.remove()
        for row in self.snapshot.rows:
            ring(self._folder, row)
        self._reader.close()
