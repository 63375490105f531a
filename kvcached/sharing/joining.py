"""Entering the ledger under a name of one's own."""

import os
import random
import time
import uuid
from contextlib import closing, suppress
from itertools import chain, count

from kvcached.errors import LedgerError, SettingError
from kvcached.memory.device import Device
from kvcached.settings import Settings
from kvcached.sharing import explain, policy
from kvcached.sharing.folder import Folder
from kvcached.sharing.ledger import Entry, Reader, Snapshot
from kvcached.sharing.row import OtherFormat, Row
from kvcached.sizes import format_size

_AGREE_SECONDS = 3.0


def first_row(device: Device, settings: Settings, default_name: str, engine: str) -> Row:
    total = device.total_bytes
    return Row(
        id=f"{time.time_ns():016x}{uuid.uuid4().hex[:16]}",
        device=device.key,
        name=settings.name or default_name,
        engine=engine,
        pid=os.getpid(),
        beat=time.time(),
        device_bytes=total,
        ceiling=int(total * settings.utilization),
        budget=None if settings.budget is None else settings.budget.of(total),
        floor=settings.floor.of(total),
        limit=None if settings.limit is None else settings.limit.of(total),
        weight=settings.weight,
    )


def objection(row: Row, neighbours: list[Row], outsiders: int = 0) -> str:
    """Why the settings in `row` cannot hold beside `neighbours`, or else nothing."""
    if row.limit is not None and row.limit < row.guaranteed:
        what = "floor" if row.floor > row.base else "smallest size"
        return (
            f"the limit of {row.name} ({format_size(row.limit)}) is below its {what} "
            f"({format_size(row.guaranteed)})."
        )
    rows = [row, *neighbours]
    return explain.floors_that_do_not_fit(rows, policy.device_room(policy.settled(rows), outsiders))


def join(folder: Folder, row: Row, *, exact_name: bool) -> tuple[Entry, Row]:
    """Publish `row`. If another tenant has its name, fail or else add a number to it."""
    try:
        entry = _enter(folder, row.but(name=""))
        try:
            with closing(Reader(folder, skip=row)) as reader:
                row = _take_name(entry, reader, row, exact_name)
                _check_welcome(row, reader.read())
        except BaseException:
            entry.remove()
            raise
    except OSError as error:
        raise LedgerError(
            f"Cannot join the ledger in {folder.path}: {error.strerror or error}. "
            "Put that right, or choose another folder with KVCACHED_DIR."
        ) from None
    return entry, row


def _enter(folder: Folder, row: Row) -> Entry:
    # The folder may be deleted at this very moment.
    for _ in range(2):
        with suppress(FileNotFoundError):
            return Entry(folder, row)
    return Entry(folder, row)


def _take_name(entry: Entry, reader: Reader, row: Row, exact: bool) -> Row:
    def look() -> tuple[dict[str, Row], set[str]]:
        """The names of other tenants, and those of our own engine's other ranks."""
        rows = [other for other in reader.read().rows if other.name]
        theirs = {other.name: other for other in rows if other.engine != row.engine}
        return theirs, {other.name for other in rows if other.engine == row.engine}

    # Ranks that were renamed after the ledger was deleted may never agree.
    agree_until = time.monotonic() + _AGREE_SECONDS
    while True:
        names, ours = look()
        if exact and row.name in names:
            raise SettingError(
                f"The name {row.name!r} is in use by pid {names[row.name].pid}. "
                "Give each tenant its own (KVCACHED_IPC_NAME)."
            )
        numbered = (f"{row.name}-{n}" if n > 1 else row.name for n in count(1))
        free = (name for name in chain(sorted(ours), numbered) if name not in names)
        entry.publish((named := row.but(name=next(free))).but(joining=True))
        names, ours = look()
        if named.name not in names and (ours <= {named.name} or time.monotonic() > agree_until):
            entry.publish(named)
            return named
        # Another newcomer chose it, or another of our ranks chose otherwise, at the same moment.
        entry.publish(row.but(name=""))
        time.sleep(random.uniform(0, 0.02))


def _check_welcome(row: Row, snapshot: Snapshot) -> None:
    for path, error in snapshot.unreadable.items():
        if isinstance(error, OtherFormat | PermissionError) and path.name.startswith(row.device):
            raise LedgerError(
                f"Cannot read {path}, which a running tenant holds: {error}. Tenants that share "
                "a device need the same version of kvcached and access to each other's files."
            )
    if reason := objection(row, [other for other in snapshot.rows if other.device == row.device]):
        raise SettingError(f"Cannot start {row.name}: {reason}")


def unique_name(row: Row, neighbours: list[Row]) -> str:
    """A newcomer to a deleted ledger may have taken a name in use. The older tenant keeps it."""
    namesakes = (r for r in neighbours if r.name == row.name and not r.joining)
    if any(r.engine != row.engine and r.id < row.id for r in namesakes):
        return f"{row.name}-{row.engine[-4:]}"
    return row.name
