"""One process's membership of one device's ledger, kept up by a thread of its own."""

import logging
import os
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from kvcached.errors import LedgerError, OutOfMemory, SettingError
from kvcached.memory.device import Device
from kvcached.settings import Settings
from kvcached.sharing import commands, explain, joining, policy, together
from kvcached.sharing.folder import Folder
from kvcached.sharing.ledger import Reader, Snapshot, ring
from kvcached.sharing.outsiders import Outsiders
from kvcached.sharing.row import Row
from kvcached.sharing.verdict import Verdict, judge
from kvcached.sizes import format_size

logger = logging.getLogger(__name__)

TICK = 0.2
"""Seconds between looks at the ledger when nobody rings."""
QUARANTINE = 2.5 * TICK
"""Seconds before a newcomer's first KV claim. If the ledger's files were deleted just before it
came, the other tenants have put their rows back by then."""
LONGEST_START = 1800.0


class Member:
    """Callers state wishes and read verdicts. They never wait on the ledger unless they ask to.

    `before` and `after` run on the member's thread, around each look at the ledger.
    """

    def __init__(
        self,
        device: Device,
        settings: Settings,
        default_name: str,
        engine: str,
        before: Callable[[], None] = lambda: None,
        after: Callable[[], None] = lambda: None,
    ) -> None:
        self.device = device
        self.verdict = Verdict()
        self.can_ask_device = False
        """Set it once asking how much is free no longer costs the process a context."""
        self.gather: together.Gather | None = None
        """Set it on every rank of an engine, and they claim fixed bytes all or not at all."""
        self.timeout = settings.wait_timeout
        self._folder = Folder.of(settings.folder)
        row = joining.first_row(device, settings, default_name, engine)
        self._entry, self._row = joining.join(self._folder, row, exact_name=bool(settings.name))
        self._reader = Reader(self._folder, device.key, skip=row)
        self._published = self._row
        self._snapshot = Snapshot()
        self._outsiders = Outsiders()
        self._claims_from = time.monotonic() + QUARANTINE
        self._mapped = self._commands = self._trim = self._looks = 0
        self._trouble = ""
        self._before, self._after = before, after
        self._changed = threading.Condition()
        self._closed = False
        self.wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._run, name="kvcached-ledger", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def row(self) -> Row:
        return self._row

    def update(self, **fields: Any) -> None:
        """Change the row, and have it published soon."""
        with self._changed:
            old, self._row = self._row, replace(self._row, **fields)
            if self._row != old and self._thread is not threading.current_thread():
                self._poke()

    def cover(self, size: int) -> bool:
        """Keep at least `size` KV bytes claimed. False, and no change, if they are not held."""
        with self._changed:
            if size > self._row.held:
                return False
            self._mapped = size
            return True

    def claim_base(self, size: int) -> None:
        """Wait until `size` KV bytes are held for good."""
        self.check(base=size)
        self.update(base=size)
        self.wait(lambda: self.cover(max(size, self._mapped)), f"{format_size(size)} of KV cache")

    def claim_fixed(self, size: int, timeout: float | None = None) -> None:
        """Wait until exactly `size` fixed bytes are held.

        The default timeout is renewed while a neighbour is starting, and so has some to return.
        With a `timeout`, a rank claims for itself, and its peers need not call.
        """
        what = f"{format_size(size)} for its weights and activations"
        if self.gather and timeout is None:
            together.claim(self, size, self.gather, LONGEST_START, what)
            return
        self.update(fixed_wanted=size, since=(began := time.time()))
        try:
            while self._row.fixed != size:
                now, starting = time.time(), self.neighbour_is_starting()
                try:
                    self.wait(lambda: self._row.fixed == size, what, timeout)
                except OutOfMemory:
                    if timeout is not None or not starting or now > began + LONGEST_START:
                        raise
        except BaseException:
            self.update(fixed_wanted=self._row.fixed)
            raise

    def neighbour_is_starting(self) -> bool:
        now = time.time()
        return any(policy.is_starting(row, now) for row in self._snapshot.rows)

    def would_admit(self, size: int) -> bool:
        """Whether the policy would make room for `size` fixed bytes."""
        row = replace(self._row, fixed_wanted=size, beat=(now := time.time()))
        plan = policy.plan([row, *self._snapshot.rows], self._outsiders.lasting, now)
        return row.id in plan.admitted or size == row.firm

    def check(self, **fields: Any) -> None:
        """Raise SettingError if the row could not hold with these changes."""
        if reason := self._objection(**fields):
            raise SettingError(f"Cannot start {self._row.name}: {reason}")

    def await_verdict(self) -> None:
        """Wait for a verdict on the row as it is now."""
        with self._changed:
            # One look may be under way already, with the old row.
            looks = self._looks + 2
            while self._looks < looks:
                self._poke()
                self.wait(partial(self._has_looked, self._looks + 1), "the ledger")

    def outsiders(self) -> int:
        """Bytes of the device that the ledger neither counts nor has made room for."""
        return policy.beyond_holds([self._row, *self._snapshot.rows], self._outsiders.at_most)

    def room_to_start(self) -> int:
        """Bytes for this tenant, once other starts have settled and all cache is given up."""
        self.await_verdict()
        rows = [replace(self._row, fixed=0, fixed_resident=0), *self._snapshot.rows]
        room = policy.device_room(policy.settled(rows), self._outsiders.lasting)
        return room - sum(row.guaranteed for row in rows)

    def unclaimed(self) -> int:
        """Bytes of the device that nobody holds or uses."""
        self.await_verdict()
        return max(0, self._unclaimed(self._row, for_kv=False))

    def holders(self) -> str:
        text = explain.holders(self._row, self._snapshot, self._outsiders.lasting, time.time())
        return f"{text} {self._trouble}".rstrip()

    def waited_in_vain(self, what: str, seconds: float) -> str:
        return f"{self._row.name} waited {seconds:g} s for {what}. {self.holders()}"

    def wait(self, granted: Callable[[], bool], what: str, timeout: float | None = None) -> None:
        """Wait until `granted()`, or raise OutOfMemory for want of `what`."""
        timeout = self.timeout if timeout is None else timeout
        with self._changed:
            # However short the timeout, what is there for the taking is granted.
            patience = max(timeout, TICK) + max(0.0, self._claims_from + TICK - time.monotonic())
            if not self._changed.wait_for(lambda: self._closed or granted(), patience):
                raise OutOfMemory(self.waited_in_vain(what, timeout))
            if self._closed:
                raise LedgerError(f"{self._row.name} has left the ledger.")

    def close(self, *, wait: bool = True) -> None:
        """Leave the ledger. Whatever is still mapped then counts as an outsider's."""
        if self._row.pid != os.getpid():
            return
        with self._changed:
            self._poke()
            self._closed = True
            self._changed.notify_all()
        if wait:
            self._thread.join()

    def _poke(self) -> None:
        """With the lock held, which keeps the descriptor open."""
        if not self._closed:
            os.eventfd_write(self.wakeup, 1)

    def _run(self) -> None:
        while self._is_open():
            with suppress(BlockingIOError):
                os.eventfd_read(self.wakeup)
            try:
                self._before()
                self._look()
                self._trouble = ""
            except Exception as error:
                # The tenant keeps serving from what it holds, and the next look may succeed.
                trouble = f"The ledger cannot be updated: {error}"
                if trouble != self._trouble:
                    logger.warning(trouble)
                self._trouble = trouble
            self._after()
            if self._is_open():
                poller = select.poll()
                poller.register(self.wakeup, select.POLLIN)
                poller.register(self._entry.bell, select.POLLIN)
                poller.poll(self._until_next_look() * 1000)
        self._entry.remove()
        for row in self._snapshot.rows:
            ring(self._folder, row)
        self._reader.close()
        os.close(self.wakeup)

    def _has_looked(self, times: int) -> bool:
        return self._looks >= times

    def _is_open(self) -> bool:
        with self._changed:
            return not self._closed

    def _until_next_look(self) -> float:
        quarantine = self._claims_from - time.monotonic()
        return quarantine if 0 < quarantine < TICK else TICK

    def _look(self) -> None:
        for message in self._entry.bell.answer():
            self._obey(message)
        now = time.time()
        # Before anything that can fail, so that the neighbours know we are still there.
        row = replace(self._row, beat=now)
        try:
            self._entry.repair(row)
            self._read(row)
        except Exception:
            self._entry.publish(row)
            raise
        neighbours = self._snapshot.rows
        if (name := joining.unique_name(row, neighbours)) != row.name:
            self.update(name=name)
        plan = policy.plan([row, *neighbours], self._outsiders.lasting, now)
        fixed, held = self._claim(row, plan)
        with self._changed:
            # What was covered while we looked stays claimed.
            held = max(held, self._mapped)
            outsiders = self._outsiders.lasting if self.can_ask_device else None
            self._row = replace(self._row, fixed=fixed, held=held, outsiders=outsiders)
            row = replace(row, fixed=fixed, held=held, outsiders=outsiders)
            self._entry.publish(row)
            self.verdict = judge(row, self._snapshot.rows, plan, self._commands, self._trim)
            self._looks += 1
            self._changed.notify_all()
        if row != self._published:
            self._published = row
            self._ring_those_concerned(row, plan)

    def _read(self, row: Row) -> None:
        self._snapshot = self._reader.read()
        if self.can_ask_device:
            total, free = self.device.total_bytes, self.device.free_bytes()
            self._outsiders.measure([row, *self._snapshot.rows], total, free, time.monotonic())
        else:
            self._outsiders.adopt(self._snapshot.rows)

    def _claim(self, row: Row, plan: policy.Plan) -> tuple[int, int]:
        """The fixed and KV bytes to hold from now on."""
        goal = min(plan.targets[row.id], max(row.wanted, row.base))
        fixed, held = min(row.fixed, row.fixed_wanted), min(row.held, goal)
        claim = row
        if row.id in plan.admitted:
            claim = replace(row, fixed=row.fixed_wanted)
            if self._unclaimed(claim, for_kv=False) < 0:
                return fixed, held
        elif goal > row.held and time.monotonic() >= self._claims_from:
            claim = replace(row, held=min(goal, row.held + self._unclaimed(row)))
        if claim.fixed <= row.fixed and claim.held <= row.held:
            return fixed, held
        self._entry.publish(claim)
        try:
            self._read(row)
        except Exception:
            self._entry.publish(row)
            raise
        if self._unclaimed(claim, for_kv=claim.held > row.held) < 0:
            return fixed, held
        return min(claim.fixed, row.fixed_wanted), min(claim.held, goal)

    def _unclaimed(self, row: Row, *, for_kv: bool = True) -> int:
        if self._snapshot.unreadable:
            return -1
        rows = [row, *self._snapshot.rows]
        room = policy.device_room(rows, self._outsiders.at_most)
        return int(min(room, policy.budget(rows)) if for_kv else room) - sum(r.held for r in rows)

    def _ring_those_concerned(self, row: Row, plan: policy.Plan) -> None:
        something_free = self._unclaimed(row, for_kv=False) > 0
        for other in self._snapshot.rows:
            target = plan.targets.get(other.id, other.held)
            can_grow = something_free and (target > other.held or other.id in plan.admitted)
            if target < other.held or can_grow:
                ring(self._folder, other)

    def _obey(self, message: bytes) -> None:
        command = commands.decode(message, self.device.total_bytes)
        if command is None or any(command.id == answer[0] for answer in self._row.answers):
            return
        error = self._objection(**command.changes) if command.changes else ""
        self._commands += 1
        if command.trim:
            self._trim = self._commands
        answers = commands.answered(self._row.answers, (command.id, self._commands, error))
        self.update(answers=answers, **({} if error else command.changes))

    def _objection(self, **fields: Any) -> str:
        row = replace(self._row, **fields)
        return joining.objection(row, self._snapshot.rows, self._outsiders.lasting)
