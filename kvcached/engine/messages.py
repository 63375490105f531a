"""What the scheduler and its workers tell each other. Sizes are blocks, the null block included."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvcached.sharing.verdict import Verdict


class Welcome(NamedTuple):
    """A worker's answer to the scheduler's first call."""

    id: str
    name: str
    smallest_chunk: int
    block_bytes: int


class Brief(NamedTuple):
    """The part of a message that is for one rank."""

    applied: int
    """By its own count of commands: one given on another host does not reach it."""
    most: int | None
    """What a poorer rank can get. More would be of no use."""


@dataclass(frozen=True)
class Usage:
    """From the scheduler. `kvcached.sharing.row.Row` explains the fields."""

    state: str
    live: int
    cached: int
    need: int
    demand: int
    usual: int
    wanted: int
    since: float
    cache: tuple[tuple[float, int], ...]
    applied: int
    short: bool
    """A request is left out for lack of blocks."""
    starved_seconds: float = field(default=0.0, compare=False)
    briefs: dict[str, Brief] = field(default_factory=dict)
    """By row id. `Ranks` fills them in if there are several."""

    def brief_for(self, rank: str) -> Brief:
        return self.briefs[rank] if self.briefs else Brief(self.applied, None)


class Shrink(NamedTuple):
    end: int
    moves: list[tuple[int, int]]
    """Blocks to copy first, from above `end` to below it."""
    transfers: frozenset[int] = frozenset()
    """Offloading jobs to wait for before that."""


class Grow(NamedTuple):
    ends: list[int]


Order = Shrink | Grow | None


@dataclass(frozen=True)
class Report(Verdict):
    """From a worker: its verdict in blocks, and how far its mapper has got."""

    ready: int = 0
    """Backed and zeroed."""
    failed: bool = False
    """Growth has stopped short, and waits to be called off with a Shrink."""
    holders: str = field(default="", compare=False)


class Ranks:
    """Lets the scheduler deal with any number of workers as with one."""

    def __init__(self, ids: list[str]) -> None:
        self._reports = dict.fromkeys(ids, Report())
        self._applied = dict.fromkeys(ids, 0)
        self._most: dict[str, int] = {}
        self.have_news = False
        """There is something to tell them, even if the scheduler has nothing."""

    def brief(self, usage: Usage) -> Usage:
        if len(self._reports) == 1:
            return usage
        commands = {rank: report.command for rank, report in self._reports.items()}
        if usage.applied == sum(commands.values()):
            self._applied = commands
        briefs = {rank: Brief(self._applied[rank], self._most.get(rank)) for rank in commands}
        return replace(usage, briefs=briefs)

    def hear(self, reports: list[Report]) -> Report:
        if len(reports) == 1:
            return reports[0]
        self._reports = dict(zip(self._reports, reports, strict=True))
        denied = {r: report.target for r, report in self._reports.items() if report.wish_denied}
        poorest = min(denied, key=denied.__getitem__, default=None)
        # The poorest goes on asking for everything, or nobody would learn that there is more.
        most = {rank: denied[poorest] for rank in self._reports if poorest and rank != poorest}
        # A rank that got all it was told to ask for has not shown the most that it can get.
        highest = max(report.target for report in reports)
        reports = [
            replace(report, target=highest, keep=max(highest, report.keep))
            if rank in self._most and rank not in denied
            else report
            for rank, report in self._reports.items()
        ]
        self.have_news, self._most = most != self._most, most
        return _combine(reports)


def _combine(reports: list[Report]) -> Report:
    """An engine has what its poorest rank has."""
    poorest = min(reports, key=lambda report: (not report.wish_denied, report.target, report.held))
    return Report(
        ready=min(report.ready for report in reports),
        failed=any(report.failed for report in reports),
        held=min(report.held for report in reports),
        target=min(report.target for report in reports),
        keep=min(report.keep for report in reports),
        wish_denied=any(report.wish_denied for report in reports),
        demand_denied=any(report.demand_denied for report in reports),
        reach=min(report.reach for report in reports),
        bound=min(report.bound for report in reports),
        usable=min(report.usable for report in reports),
        command=sum(report.command for report in reports),
        trim=sum(report.trim for report in reports),
        alone=all(report.alone for report in reports),
        holders=poorest.holders,
    )
