"""Sparse memory that is paid for from an account. Buffers, pools and heaps are built on it."""

import threading
import time
from typing import Any

from kvcached.api import captures
from kvcached.api.account import Account
from kvcached.errors import Misuse, OutOfMemory, SettingError
from kvcached.memory import _native
from kvcached.memory.geometry import Extent
from kvcached.memory.sparse import Sparse
from kvcached.sizes import format_size, parse_size

MAX_REGION_BYTES = 1 << 42
_RETRY = 0.1


def as_bytes(account: Account, value: int | str, what: str) -> int:
    try:
        return parse_size(value).of(account.device.total_bytes)
    except SettingError as error:
        raise Misuse(f"{what}: {error}") from None


def check_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not 0 <= timeout <= 1e9:
        raise Misuse(f"timeout={timeout!r} is not valid: use seconds, or None for the default.")
    return timeout


class Region:
    """Thread-safe. No lock is held while waiting for the ledger."""

    def __init__(self, account: Account, size: int, kind: str) -> None:
        account.check_open()
        if not 0 < size <= MAX_REGION_BYTES:
            raise Misuse(
                f"A {kind} cannot have {size} bytes: it takes 1 B to "
                f"{format_size(MAX_REGION_BYTES)}."
            )
        self.lock = threading.RLock()
        self._account, self._kind = account, kind
        self._sparse: Sparse | None = Sparse(account.device.backend, size, account.member.wakeup)
        if account.device.ordinal is not None:
            captures.protect(self._sparse.reservation)

    @property
    def sparse(self) -> Sparse:
        self._account.check_open()
        if self._sparse is None:
            raise Misuse(f"The {self._kind} is closed.")
        return self._sparse

    def view(self, offset: int, size: int) -> Any:
        with self.lock:
            return self.sparse.reservation.view(offset, size)

    def commit(self, extents: list[Extent], timeout: float | None, *, as_a_whole: bool) -> None:
        check_timeout(timeout)
        member = self._account.member
        deadline = time.monotonic() + (member.timeout if timeout is None else timeout)
        while True:
            with self.lock:
                size = self.sparse.plan(extents, as_a_whole=as_a_whole).size
            try:
                with self._account.claim(size, max(0.0, deadline - time.monotonic())), self.lock:
                    # Another thread may have released a page that the first plan counted on.
                    plan = self.sparse.plan(extents, as_a_whole=as_a_whole)
                    if plan.size <= size:
                        return self.sparse.commit(plan)
            except _native.DeviceError as error:
                if time.monotonic() >= deadline:
                    raise OutOfMemory(
                        f"The device refuses {format_size(size)}: {error}. {member.holders()}"
                    ) from None
                time.sleep(_RETRY)

    def release(self, extents: list[Extent]) -> None:
        with self.lock:
            self.sparse.release(extents)
        self._account.refresh()

    def close(self) -> None:
        with self.lock:
            sparse, self._sparse = self._sparse, None
            if sparse is not None:
                sparse.close()
        self._account.refresh()

    def forked(self) -> None:
        self.lock, self._sparse = threading.RLock(), None
