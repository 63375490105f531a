"""What a Python tenant tells the ledger, and how it answers when asked for memory."""

import logging
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

from kvcached.api import captures
from kvcached.errors import Misuse, OutOfMemory
from kvcached.memory.device import Device
from kvcached.settings import Settings
from kvcached.sharing.member import TICK, Member
from kvcached.sizes import format_size

logger = logging.getLogger(__name__)

ASK_AGAIN = 2.0
"""Seconds for which memory that was asked for, and not given, is left alone."""


class Owner(Protocol):
    """Something that has memory on an account."""

    @property
    def spare_bytes(self) -> int:
        """Backed, but holding nothing."""

    def trim(self) -> None: ...
    def close(self) -> None: ...
    def _forked(self) -> None: ...


class Account:
    """What is backed is read from the device's backend, so no release has to be reported."""

    def __init__(self, device: Device, settings: Settings, default_name: str) -> None:
        self.device = device
        self.owners: weakref.WeakSet[Owner] = weakref.WeakSet()
        self.callback: Callable[[int], object] | None = None
        self.lock = threading.RLock()
        self._closed = ""
        self._asked_for = self._granted = self._promised = self._trimmed = 0
        self._refused_until = 0.0
        self._next_hold = threading.Lock()
        self._asked = threading.Event()
        self.member = Member(
            device, settings, default_name, uuid.uuid4().hex, self.refresh, self._notice
        )
        self.member.can_ask_device = True
        self.refresh()
        self.member.start()
        threading.Thread(target=self._answer, name="kvcached-reclaim", daemon=True).start()
        _accounts.add(self)

    def check_open(self) -> None:
        if self._closed:
            raise Misuse(f"The tenant {self.member.row.name} {self._closed}.")

    def adopt(self, owner: Owner) -> None:
        with self.lock:
            self.check_open()
            self.owners.add(owner)

    @contextmanager
    def claim(self, size: int, timeout: float | None) -> Iterator[None]:
        """Within the block, `size` more bytes may be backed."""
        if size:
            self._await(size, timeout)
        try:
            yield
        finally:
            with self.lock:
                self._granted -= size
            self.refresh()

    def within_reach(self, size: int) -> bool:
        return self._taken + size <= self.member.verdict.reach

    @contextmanager
    def hold(self, size: int, timeout: float | None) -> Iterator[None]:
        self.check_open()
        member = self.member
        if size > member.row.ceiling:
            raise OutOfMemory(f"A hold of {format_size(size)} can never fit. {member.holders()}")
        self._take_hold(size, timeout)
        try:
            # Published before the caller allocates, or neighbours would count that twice.
            member.await_verdict()
            yield
        finally:
            self._change_holds(held=-size, wanted=-size)
            if not self._closed:
                member.await_verdict()

    def between_captures(self, *, wait: bool = True) -> AbstractContextManager[bool]:
        """Memory is released only within this block, and only if it yields True."""
        if self.device.ordinal is None:
            return nullcontext(True)
        return captures.held_off(wait=wait)

    @contextmanager
    def releasing(self) -> Iterator[None]:
        """The same for a release that cannot be put off."""
        with self.between_captures() as possible:
            if not possible:
                raise Misuse("Memory cannot be released while this thread captures a CUDA graph.")
            yield

    def trim(self) -> None:
        for owner in self._owners():
            owner.trim()

    def refresh(self) -> None:
        if self.device.ordinal is not None:
            captures.watch()
        spare = sum(owner.spare_bytes for owner in self._owners())
        with self.lock:
            if self._closed:
                return
            taken, backed = self._taken, self.device.backend.backed_bytes
            live = max(0, backed - spare)
            demand = taken + self._asked_for if self._asked_for or self._granted else live
            holding = self.member.row.hold
            pinned = 0 if self.callback else live
            if self._granted or time.monotonic() < self._refused_until:
                pinned = taken
            self.member.cover(taken)
            self.member.update(
                state="starved" if self._asked_for else "busy" if live or holding else "idle",
                used=backed,
                live=live,
                pinned=pinned,
                need=demand if self._asked_for else 0,
                demand=demand,
                wanted=demand,
            )

    def close(self) -> None:
        if not self._closed:
            for owner in self._owners():
                owner.close()
            self.abandon()
        self.member.close()

    def abandon(self) -> None:
        """Waits for nothing, so the garbage collector may call it."""
        self._closed = self._closed or "is closed"
        self._asked.set()
        self.member.close(wait=False)

    @property
    def _taken(self) -> int:
        """What is backed, or granted and about to be."""
        backed = self.device.backend.backed_bytes
        # A grant that is half mapped would count twice.
        return min(backed + self._granted, self._promised) if self._granted else backed

    def _owners(self) -> list[Owner]:
        with self.lock:
            return list(self.owners)

    def _take_hold(self, size: int, timeout: float | None) -> None:
        """One at a time, since two that each fit may not fit together. Giving back never waits."""
        member, what = self.member, f"a hold of {format_size(size)}"
        patience = member.timeout if timeout is None else timeout
        if not self._next_hold.acquire(timeout=max(patience, TICK)):
            raise OutOfMemory(member.waited_in_vain(what, patience))
        try:
            member.update(since=time.time())
            self._change_holds(held=0, wanted=size)
            # A look that is under way may still be lowering what is held.
            member.await_verdict()
            member.wait_out_starts(
                lambda: member.row.fixed >= member.row.hold + size, what, timeout
            )
            self._change_holds(held=size, wanted=0, baseline=member.outsiders())
        except BaseException:
            self._change_holds(held=0, wanted=-size)
            raise
        finally:
            self._next_hold.release()

    def _change_holds(self, *, held: int, wanted: int, **fields: int) -> None:
        with self.lock:
            row = self.member.row
            self.member.update(
                hold=row.hold + held, fixed_wanted=row.fixed_wanted + wanted, **fields
            )

    def _await(self, size: int, timeout: float | None) -> None:
        member, what = self.member, f"{format_size(size)} more"
        if not self.within_reach(size):
            # The caller may hold a lock that a capturing thread needs.
            with self.between_captures(wait=False) as possible:
                if possible:
                    self.trim()
            member.await_verdict()
            if self.device.backend.backed_bytes + size > member.verdict.bound:
                raise OutOfMemory(
                    f"{member.row.name} has {format_size(self._taken)} and asks for {what}, but "
                    f"may have at most {format_size(member.verdict.bound)}. {member.holders()}"
                )
        with self.lock:
            if not self._asked_for:
                member.update(since=time.time())
            self._asked_for += size
        self.refresh()
        deadline = time.monotonic() + (member.timeout if timeout is None else timeout)
        asking = size
        try:
            while True:
                left = max(0.0, deadline - time.monotonic())
                member.wait(lambda: member.row.held >= self._taken + size, what, round(left, 1))
                with self.lock:
                    if member.cover(total := self._taken + size):
                        self._granted, self._promised = self._granted + size, total
                        # At the same moment, or neighbours would make room for it twice.
                        self._asked_for, asking = self._asked_for - size, 0
                        return
        finally:
            with self.lock:
                self._asked_for -= asking
            self.refresh()

    def _notice(self) -> None:
        verdict = self.member.verdict
        if self._owed() or verdict.command > self.member.row.applied:
            self._asked.set()

    def _owed(self) -> int:
        row = self.member.row
        target = self.member.verdict.target
        if row.limit is not None and time.monotonic() >= self._refused_until:
            # No target lies below what is pinned, but a limit may.
            target = min(target, row.limit)
        return 0 if self._granted else max(0, self.device.backend.backed_bytes - target)

    def _answer(self) -> None:
        """On a thread of its own, since a callback may wait for the ledger's."""
        while self._asked.wait() and not self._closed:
            self._asked.clear()
            verdict = self.member.verdict
            try:
                if self._owed() or verdict.trim > self._trimmed:
                    self._trimmed = verdict.trim
                    self._give_back()
            except Exception:
                if not self._closed:
                    logger.exception("%s failed to give memory back.", self.member.row.name)
            if self._owed():
                self._refused_until = time.monotonic() + ASK_AGAIN
            self.refresh()
            self.member.update(applied=verdict.command)

    def _give_back(self) -> None:
        self.trim()
        if (owed := self._owed()) and self.callback and time.monotonic() >= self._refused_until:
            self.callback(owed)
            self.trim()


_accounts: weakref.WeakSet[Account] = weakref.WeakSet()


def _disown_in_child() -> None:
    for account in _accounts:
        account.lock = threading.RLock()
        account._closed = "belongs to the parent process. Make a new one after fork"
        for owner in account.owners:
            owner._forked()


os.register_at_fork(after_in_child=_disown_in_child)
