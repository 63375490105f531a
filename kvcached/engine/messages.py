"""What the scheduler and its workers tell each other. Sizes are blocks, the null block included."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Welcome(NamedTuple):
    """A worker's answer to the scheduler's first call."""

    name: str
    smallest_chunk: int
    block_bytes: int


@dataclass(frozen=True)
class Usage:
    """From the scheduler. `kvcached.sharing.row.Row` explains the fields."""

    state: str
    live: int
    cached: int
    need: int
    demand: int
    wanted: int
    since: float
    cache: tuple[tuple[float, int], ...]
    applied: int
    short: bool
    """A request is left out for lack of blocks."""
    starved_seconds: float = field(default=0.0, compare=False)


class Shrink(NamedTuple):
    end: int
    moves: list[tuple[int, int]]
    """Blocks to copy first, from above `end` to below it."""


class Grow(NamedTuple):
    ends: list[int]


Order = Shrink | Grow | None


@dataclass(frozen=True)
class Report:
    """From a worker. `kvcached.sharing.member.Verdict` explains most of the fields."""

    ready: int = 0
    """Backed and zeroed."""
    failed: bool = False
    """Growth has stopped short, and waits to be called off with a Shrink."""
    held: int = 0
    target: int = 0
    wish_denied: bool = False
    demand_denied: bool = False
    reach: int = 0
    bound: int = 0
    usable: int = 0
    """What its own limit and the budget allow."""
    command: int = 0
    trim: int = 0
    holders: str = field(default="", compare=False)


def combine(reports: list[Report]) -> Report:
    """An engine has what its poorest rank has."""
    if len(reports) == 1:
        return reports[0]
    poorest = min(reports, key=lambda report: (report.held, report.target))
    return Report(
        ready=min(report.ready for report in reports),
        failed=any(report.failed for report in reports),
        held=poorest.held,
        target=min(report.target for report in reports),
        wish_denied=any(report.wish_denied for report in reports),
        demand_denied=any(report.demand_denied for report in reports),
        reach=min(report.reach for report in reports),
        bound=min(report.bound for report in reports),
        usable=min(report.usable for report in reports),
        command=min(report.command for report in reports),
        trim=min(report.trim for report in reports),
        holders=poorest.holders,
    )
