"""The ledger's files: one row and one doorbell per tenant and device.

Only its owner writes a row, and holds a lock on it as a sign of life. Nothing else is ever locked,
so a process that is stopped or killed at any moment holds up nobody. Claims are atomic all the
same: a tenant publishes its claim, then reads the others, and withdraws if the sum does not fit.
Of two that claim at once, at least one sees the other.
"""

import fcntl
import os
import time
import weakref
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from kvcached.sharing.doorbell import Doorbell
from kvcached.sharing.folder import Folder
from kvcached.sharing.row import PAGE, OtherFormat, Row

_TORN_READ_TRIES = 3
_ABANDONED_AFTER = 60.0
_MOVED = b"moved"
"""Written over a row whose owner has made a new file, so that nobody takes it for dead."""
_REAPPEARS_WITHIN = 3.0


@dataclass
class Snapshot:
    rows: list[Row] = field(default_factory=list)
    unreadable: dict[Path, Exception] = field(default_factory=dict)
    """Live tenants whose holdings are not known. While there are any, no claim is safe."""


def _stem(row: Row) -> str:
    return f"{row.device}.{row.id}"


def ring(folder: Folder, row: Row, message: bytes = b"") -> None:
    """Wake the owner of `row`. If its bell is missing, it wakes soon by itself."""
    with suppress(OSError), closing(Doorbell(folder.path / f"{_stem(row)}.bell")) as bell:
        bell.ring(message)


class Entry:
    """The files of a row that this process owns."""

    def __init__(self, folder: Folder, row: Row) -> None:
        self._folder = folder
        self._path = folder.path / f"{_stem(row)}.row"
        self._fd = -1
        self._bell: Doorbell | None = None
        _entries.add(self)
        try:
            self._create(row)
        except BaseException:
            self.remove()
            raise

    @property
    def bell(self) -> Doorbell:
        assert self._bell is not None
        return self._bell

    def publish(self, row: Row) -> None:
        os.pwrite(self._fd, row.encode(), 0)

    def repair(self, row: Row) -> None:
        """Put the files back if they were deleted or replaced."""
        with suppress(OSError):
            if os.path.samestat(self._path.lstat(), os.fstat(self._fd)) and os.path.samestat(
                self._path.with_suffix(".bell").lstat(), os.fstat(self.bell.fileno())
            ):
                return
        self._create(row)

    def remove(self) -> None:
        if self._fd >= 0:
            _remove_files(self._path)
        self.close()

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)
        if self._bell is not None:
            self._bell.close()

    def _create(self, row: Row) -> None:
        mode = self._folder.create()
        # Under another name until it is locked and whole, or a reader would take it for dead.
        draft = self._path.with_suffix(".new")
        fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        try:
            os.fchmod(fd, mode)
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.pwrite(fd, row.encode(), 0)
            draft.replace(self._path)
        except BaseException:
            os.close(fd)
            draft.unlink(missing_ok=True)
            raise
        old_fd, self._fd = self._fd, fd
        if old_fd >= 0:
            with suppress(OSError):
                os.pwrite(old_fd, _MOVED, 0)
            os.close(old_fd)
        old_bell, self._bell = self._bell, Doorbell.create(self._path.with_suffix(".bell"), mode)
        if old_bell is not None:
            old_bell.close()


_entries: weakref.WeakSet[Entry] = weakref.WeakSet()


def _close_in_child() -> None:
    # A child that kept the lock would keep its dead parent's memory claimed.
    for entry in _entries:
        entry.close()


os.register_at_fork(after_in_child=_close_in_child)


class Reader:
    """Reads the live rows of one device, or of all, and clears away the dead.

    It keeps each row open, so deleting the files hides nobody whom it has seen before.
    """

    def __init__(self, folder: Folder, device: str | None = None, skip: Row | None = None) -> None:
        self._folder = folder
        self._prefix = f"{device}." if device else ""
        self._skip = f"{_stem(skip)}.row" if skip else None
        self._open: dict[str, int] = {}
        self._last: dict[str, tuple[bytes, Row]] = {}
        self._missed_at: dict[str, float] = {}

    def read(self) -> Snapshot:
        snapshot = Snapshot()
        for name in self._names():
            try:
                if (fd := self._live_file(name)) is not None:
                    snapshot.rows.append(self._read_row(name, fd))
            except (OSError, ValueError, OtherFormat) as error:
                snapshot.unreadable[self._folder.path / name] = error
                if name in self._last:
                    snapshot.rows.append(self._last[name][1])
        return snapshot

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _names(self) -> list[str]:
        names = set(self._open)
        for name in self._folder.names():
            if name.startswith(self._prefix) and name != self._skip:
                if name.endswith(".row"):
                    names.add(name)
                elif name.endswith(".new"):
                    _remove_if_abandoned(self._folder.path / name)
        return sorted(names)

    def _live_file(self, name: str) -> int | None:
        old = self._open.get(name)
        if old is not None and _is_locked(old):
            return old
        fd = _open_if_live(self._folder.path / name)
        if old is not None:
            if fd is None and os.pread(old, len(_MOVED), 0) == _MOVED:
                now = time.monotonic()
                if now < self._missed_at.setdefault(name, now) + _REAPPEARS_WITHIN:
                    raise FileNotFoundError("deleted again, and not yet put back")
            os.close(self._open.pop(name))
            self._last.pop(name, None)
            self._missed_at.pop(name, None)
        if fd is not None:
            self._open[name] = fd
        return fd

    def _read_row(self, name: str, fd: int) -> Row:
        for tries_left in reversed(range(_TORN_READ_TRIES)):
            page = os.pread(fd, PAGE, 0)
            if name in self._last and self._last[name][0] == page:
                break
            try:
                self._last[name] = page, Row.decode(page)
                break
            except ValueError:
                if not tries_left:
                    raise
        return self._last[name][1]


def _open_if_live(path: Path) -> int | None:
    """The files of a dead tenant are removed."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except FileNotFoundError:
        return None
    if _is_locked(fd):
        return fd
    with suppress(FileNotFoundError):
        replaced = not os.path.samestat(os.fstat(fd), path.lstat())
        if replaced:
            os.close(fd)
            return _open_if_live(path)
        _remove_files(path)
    os.close(fd)
    return None


def _is_locked(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _remove_files(row_path: Path) -> None:
    for path in (row_path.with_suffix(".bell"), row_path):
        # In a sticky folder, only their owner can.
        with suppress(OSError):
            path.unlink()


def _remove_if_abandoned(draft: Path) -> None:
    with suppress(OSError):
        if time.time() - draft.lstat().st_mtime > _ABANDONED_AFTER:
            draft.unlink()
