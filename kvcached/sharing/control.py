"""Looking at tenants and steering them, from any process."""

import difflib
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from kvcached.errors import LedgerError, SettingError
from kvcached.settings import Settings
from kvcached.sharing import commands, policy
from kvcached.sharing.folder import Folder
from kvcached.sharing.ledger import Reader, ring
from kvcached.sharing.row import Row
from kvcached.sizes import format_size

TIMEOUT = 30.0
_POLL = 0.01
_RESEND = 0.5


@dataclass(frozen=True)
class TenantInfo:
    """One tenant's use of one device."""

    ipc: str
    device: str
    pid: int
    state: str
    """starting, busy, idle, starved, sleeping, waking or stopped."""
    used_bytes: int
    live_bytes: int
    cached_bytes: int
    fixed_bytes: int
    floor_bytes: int
    limit_bytes: int | None
    weight: float


def tenants() -> list[TenantInfo]:
    """Every live tenant in the ledger, once for each device that it uses.

    >>> sum(tenant.used_bytes for tenant in tenants()) >= 0
    True
    """
    with closing(open_ledger()) as reader:
        return summarize(read_rows(reader))


def set_limit(name: str, size: str | int | None, timeout: float = TIMEOUT) -> list[TenantInfo]:
    """Cap a tenant's KV bytes on each of its devices, and wait until it is within the cap.

    `None` lifts the cap. Returns the tenant as it is afterwards.

    >>> import kvcached
    >>> with kvcached.Tenant("job", device="cpu"):
    ...     set_limit("job", "4GiB")[0].limit_bytes
    4294967296
    """
    return _command(name, {"limit": size}, timeout=timeout)


def set_floor(name: str, size: str | int, timeout: float = TIMEOUT) -> list[TenantInfo]:
    """Set the KV bytes that a tenant can always get. Floors that do not fit are refused."""
    return _command(name, {"floor": size}, timeout=timeout)


def set_weight(name: str, weight: float | str, timeout: float = TIMEOUT) -> list[TenantInfo]:
    """Set a tenant's share under contention, relative to its neighbours' weights."""
    return _command(name, {"weight": weight}, timeout=timeout)


def trim(name: str, timeout: float = TIMEOUT) -> list[TenantInfo]:
    """Have a tenant drop its cache and give back what its running requests do not use."""
    return _command(name, {}, timeout=timeout, drop_cache=True)


def open_ledger() -> Reader:
    return Reader(_folder())


def read_rows(reader: Reader) -> list[Row]:
    try:
        return [row for row in reader.read().rows if row.name and not row.joining]
    except OSError as error:
        raise LedgerError(f"Cannot read the ledger: {error}.") from None


def summarize(rows: list[Row]) -> list[TenantInfo]:
    """Ranks of one engine that share a device are added up."""
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.name, row.device].append(row)
    now = time.time()
    return [
        TenantInfo(
            ipc=name,
            device=device,
            pid=min(row.pid for row in ranks),
            state=_state(ranks, now),
            used_bytes=sum(row.used for row in ranks),
            live_bytes=sum(row.live for row in ranks),
            cached_bytes=sum(row.cached for row in ranks),
            fixed_bytes=sum(row.fixed for row in ranks),
            floor_bytes=sum(row.floor for row in ranks),
            limit_bytes=None if ranks[0].limit is None else sum(r.limit or 0 for r in ranks),
            weight=ranks[0].weight,
        )
        for (name, device), ranks in sorted(groups.items())
    ]


def _state(ranks: list[Row], now: float) -> str:
    if any(policy.is_stopped(row, now) for row in ranks):
        return "stopped"
    # Data-parallel ranks each have requests of their own.
    return max((row.state for row in ranks), key=lambda state: (state != "idle", state != "busy"))


def _folder() -> Folder:
    return Folder.of(Settings.from_environment().folder)


def _command(
    name: str, changes: dict[str, Any], *, timeout: float, drop_cache: bool = False
) -> list[TenantInfo]:
    folder, command_id = _folder(), uuid.uuid4().hex[: commands.ID_LENGTH]
    message = commands.encode(command_id, changes, drop_cache)
    with closing(Reader(folder)) as reader:
        rows = _await_effect(
            name, command_id, reader, lambda row: ring(folder, row, message), timeout
        )
    return summarize(rows)


def _await_effect(
    name: str, command_id: str, reader: Reader, send: Callable[[Row], None], timeout: float
) -> list[Row]:
    deadline, next_send = time.monotonic() + timeout, 0.0
    numbers: dict[str, int] = {}
    while True:
        rows = _rows_named(name, read_rows(reader))
        for row in rows:
            for answered, number, error in row.answers:
                if answered == command_id:
                    if error:
                        raise SettingError(f"Refused: {error}")
                    numbers[row.id] = number
        if all(row.id in numbers and row.applied >= numbers[row.id] for row in rows):
            return rows
        now = time.monotonic()
        if now > deadline:
            raise LedgerError(_unfinished(rows, all(row.id in numbers for row in rows), timeout))
        if now >= next_send:
            # Again, in case the bell was being replaced. A tenant obeys each command once.
            next_send = now + _RESEND
            for row in rows:
                if row.id not in numbers:
                    send(row)
        time.sleep(_POLL)


def _rows_named(name: str, rows: list[Row]) -> list[Row]:
    if named := [row for row in rows if row.name == name]:
        return named
    names = sorted({row.name for row in rows})
    if close := difflib.get_close_matches(name, names, n=1):
        hint = f"Did you mean {close[0]!r}?"
    else:
        hint = f"The tenants are {', '.join(names)}." if names else "No tenants are running."
    raise SettingError(f"No tenant is named {name!r}. {hint}")


def _unfinished(rows: list[Row], answered: bool, timeout: float) -> str:
    who = f"{rows[0].name} (pid {rows[0].pid})"
    if answered:
        used = format_size(sum(row.used for row in rows))
        return f"{who} has taken the command, but after {timeout:g} s it still uses {used}."
    return f"{who} has not answered in {timeout:g} s. It will take the command if it resumes."
