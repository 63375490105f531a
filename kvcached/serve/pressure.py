"""Putting models to sleep when a neighbour needs the memory that their weights take."""

import asyncio
import logging
import time
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

from kvcached.errors import LedgerError
from kvcached.serve.fleet import Fleet
from kvcached.sharing import policy
from kvcached.sharing.control import open_ledger, read_rows
from kvcached.sharing.row import Row

logger = logging.getLogger(__name__)

IDLE_FOR_CACHE = 5.0
"""Seconds that a model must have been idle to sleep for a neighbour that runs, if slowly."""
TURN = 10.0
"""Seconds that a neighbour waits, and that a busy model has been awake, before the two swap."""
_TICK = 0.05


@dataclass(frozen=True)
class Candidate:
    """An engine of ours that is awake. Times are seconds."""

    name: str
    busy: bool
    unused_for: float
    awake_for: float
    leaving: bool = False
    """It is on its way to sleep already."""


def choose_sleeper(rows: Sequence[Row], awake: Sequence[Candidate], now: float) -> str | None:
    """Who should sleep next on one device: the least recently used, and only if it helps."""
    here = {row.name for row in rows}
    gone = {each.name for each in awake if each.leaving}
    staying = [each for each in awake if each.name in here and not each.leaving]
    staying.sort(key=lambda each: (each.busy, -each.unused_for))
    current = _plan_without(rows, gone, now)

    def plan_without(group: list[Candidate]) -> policy.Plan:
        return _plan_without(rows, gone | {each.name for each in group}, now)

    for row in rows:
        if row.fixed_wanted > row.fixed and row.id not in current.admitted:
            overdue = now - row.since > TURN
            group = [c for c in staying if not c.busy or (overdue and c.awake_for > TURN)]
            if group and row.id in plan_without(group).admitted:
                return group[0].name
        elif row.demand > (target := current.targets[row.id]):
            group = [c for c in staying if not c.busy and c.unused_for > IDLE_FOR_CACHE]
            # Where the budget is what binds, the room that weights leave is of no use.
            freed = plan_without(group)
            if freed.pool > current.pool and freed.targets[row.id] > target:
                return group[0].name
    return None


def _plan_without(rows: Sequence[Row], asleep: Collection[str], now: float) -> policy.Plan:
    def emptied(row: Row) -> Row:
        return row.without_wishes().but(fixed=0, fixed_resident=0, held=0)

    outsiders = max(row.outsiders or 0 for row in rows)
    return policy.plan([emptied(r) if r.name in asleep else r for r in rows], outsiders, now)


async def relieve(fleet: Fleet) -> None:
    """Watch the ledger for as long as the server runs."""
    with closing(open_ledger()) as reader:
        while True:
            await asyncio.sleep(_TICK)
            # The engines report a ledger that cannot be read.
            with suppress(LedgerError):
                _relieve_once(fleet, read_rows(reader))


def _relieve_once(fleet: Fleet, rows: list[Row]) -> None:
    short = {row.device for row in rows if row.fixed_wanted > row.fixed or row.demand > row.held}
    for device in short:
        now = time.monotonic()
        replicas = {r.name: r for r in fleet.replicas if r.state in ("ready", "draining")}
        awake = [
            Candidate(
                name,
                busy=replica.in_flight > 0,
                unused_for=now - replica.last_used,
                awake_for=now - replica.ready_since,
                leaving=replica.state == "draining",
            )
            for name, replica in replicas.items()
            if replica.can_sleep
        ]
        on_device = [row for row in rows if row.device == device]
        if name := choose_sleeper(on_device, awake, time.time()):
            logger.info("%s: going to sleep, as a neighbour needs its memory", name)
            replicas[name].sleep()
