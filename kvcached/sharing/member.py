"""One process's membership of one device's ledger, kept up by a thread of its own."""

import logging
import os
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from kvcached.errors import LedgerError, OutOfMemory, SettingError
from kvcached.memory.device import Device
from kvcached.settings import Settings
from kvcached.sharing import commands, explain, joining, policy, together
from kvcached.sharing.clerk import Clerk
from kvcached.sharing.folder import Folder
from kvcached.sharing.row import Row
from kvcached.sharing.verdict import Verdict, judge
from kvcached.sizes import format_size

logger = logging.getLogger(__name__)

TICK = 0.2
"""Seconds between a tenant's signs of life, and its looks at the ledger when nobody rings."""
QUARANTINE = 2.5 * TICK
"""Seconds before a newcomer's first KV claim. If the ledger's files were deleted just before it
came, the other tenants have put their rows back by then."""
LONGEST_START = 1800.0
_SLOWEST_LOOK = 2.0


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
        folder = Folder.of(settings.folder)
        row = joining.first_row(device, settings, default_name, engine)
        entry, self._row = joining.join(folder, row, exact_name=bool(settings.name))
        self._clerk = Clerk(folder, device, entry, self._row)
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
            old, self._row = self._row, self._row.but(**fields)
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

        With a `timeout`, a rank claims for itself, and its peers need not call.
        """
        what = f"{format_size(size)} for its weights and activations"
        if self.gather and timeout is None:
            together.claim(self, size, self.gather, LONGEST_START, what)
            return
        self.update(fixed_wanted=size, since=time.time())
        try:
            self.wait_out_starts(lambda: self._row.fixed == size, what, timeout)
        except BaseException:
            self.update(fixed_wanted=self._row.fixed)
            raise

    def wait_out_starts(
        self, granted: Callable[[], bool], what: str, timeout: float | None
    ) -> None:
        """As `wait`, but the default timeout is renewed while a neighbour is starting, and so has
        memory to return."""
        began = time.monotonic()
        while not granted():
            now, starting = time.monotonic(), self.neighbour_is_starting()
            try:
                self.wait(granted, what, timeout)
            except OutOfMemory:
                if timeout is not None or not starting or now > began + LONGEST_START:
                    raise

    def neighbour_is_starting(self) -> bool:
        now = time.time()
        return any(policy.is_starting(row, now) for row in self._neighbours)

    def would_admit(self, size: int) -> bool:
        """Whether the policy would make room for `size` fixed bytes."""
        row = self._row.but(fixed_wanted=size, beat=(now := time.time()))
        plan = policy.plan([row, *self._neighbours], self._clerk.outsiders.lasting, now)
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
        return policy.beyond_holds([self._row, *self._neighbours], self._clerk.outsiders.at_most)

    def room_to_start(self) -> int:
        """Bytes for this tenant, once other starts have settled and all cache is given up."""
        self.await_verdict()
        rows = [self._row.but(fixed=0, fixed_resident=0), *self._neighbours]
        room = policy.device_room(policy.settled(rows), self._clerk.outsiders.lasting)
        return room - sum(row.guaranteed for row in rows)

    def unclaimed(self) -> int:
        """Bytes of the device that nobody holds or uses."""
        self.await_verdict()
        return max(0, self._clerk.unclaimed(self._row, for_kv=False))

    def holders(self) -> str:
        clerk = self._clerk
        text = explain.holders(self._row, clerk.snapshot, clerk.outsiders.lasting, time.time())
        return f"{text} {self._trouble}".rstrip()

    def waited_in_vain(self, what: str, seconds: float) -> str:
        return f"{self._row.name} waited {seconds:g} s for {what}. {self.holders()}"

    def wait(self, granted: Callable[[], bool], what: str, timeout: float | None = None) -> None:
        """Wait until `granted()`, or raise OutOfMemory for want of `what`."""
        timeout = self.timeout if timeout is None else timeout
        with self._changed:
            # However short the timeout, what is there for the taking is granted.
            patience = max(timeout, TICK) + max(0.0, self._claims_from + TICK - time.monotonic())
            looks = self._looks + 2

            def ended() -> bool:
                return self._closed or granted()

            if not self._changed.wait_for(ended, patience):
                # On a busy host, the ledger's thread may not have had its turn yet.
                self._poke()
                self._changed.wait_for(lambda: ended() or self._looks >= looks, _SLOWEST_LOOK)
            if self._closed:
                raise LedgerError(f"{self._row.name} has left the ledger.")
            if not granted():
                raise OutOfMemory(self.waited_in_vain(what, timeout))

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

    @property
    def _neighbours(self) -> list[Row]:
        return self._clerk.snapshot.rows

    def _poke(self) -> None:
        """With the lock held, which keeps the descriptor open."""
        if not self._closed:
            os.eventfd_write(self.wakeup, 1)

    def _run(self) -> None:
        called = True
        while self._is_open():
            with suppress(BlockingIOError):
                os.eventfd_read(self.wakeup)
            try:
                self._before()
                self._take_turn(called)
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
                poller.register(self._clerk.entry.bell, select.POLLIN)
                called = bool(poller.poll(self._until_next_look() * 1000))
        self._clerk.leave()
        os.close(self.wakeup)

    def _has_looked(self, times: int) -> bool:
        return self._looks >= times

    def _is_open(self) -> bool:
        with self._changed:
            return not self._closed

    def _until_next_look(self) -> float:
        quarantine = self._claims_from - time.monotonic()
        return quarantine if 0 < quarantine < TICK else TICK

    def _take_turn(self, called: bool) -> None:
        entry = self._clerk.entry
        for message in entry.bell.answer():
            called = True
            self._obey(message)
        row = self._row.but(beat=time.time())
        try:
            entry.repair(row)
            if called or not self._clerk.may_rest(row):
                self._look(row, called)
                return
        except Exception:
            # Withdraws a claim that was not checked, and tells the neighbours that we live.
            entry.publish(row.but(fixed=self._row.fixed, held=self._row.held))
            raise
        entry.publish(row)

    def _look(self, row: Row, called: bool) -> None:
        clerk = self._clerk
        clerk.read(row, ask_device=self.can_ask_device)
        if (name := joining.unique_name(row, self._neighbours)) != row.name:
            self.update(name=name)
        plan = policy.plan([row, *self._neighbours], clerk.outsiders.lasting, row.beat)
        fixed, held = clerk.claim(row, plan, kv_too=time.monotonic() >= self._claims_from)
        with self._changed:
            # What was covered while we looked stays claimed.
            held = max(held, self._mapped)
            outsiders = clerk.outsiders.lasting if self.can_ask_device else None
            self._row = self._row.but(fixed=fixed, held=held, outsiders=outsiders)
            # And what was unmapped meanwhile is not shown as used, since a neighbour may take it.
            row = row.but(fixed=fixed, held=held, used=min(row.used, held), outsiders=outsiders)
            clerk.entry.publish(row)
            self.verdict = judge(row, self._neighbours, plan, self._commands, self._trim)
            self._looks += 1
            self._changed.notify_all()
        # Not when rung, or two that wait would ring each other without end.
        clerk.announce(row, plan, remind=not called)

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
        row = self._row.but(**fields)
        return joining.objection(row, self._neighbours, self._clerk.outsiders.lasting)
