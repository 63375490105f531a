"""What a tenant is told of its place on a device."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvcached.sharing import policy
from kvcached.sharing.row import Row


@dataclass(frozen=True)
class Verdict:
    """What the policy makes of a member's latest wishes, in KV bytes."""

    held: int = 0
    target: int = 0
    keep: int = 0
    """Running requests that use more than this are preempted. At least the target."""
    wish_denied: bool = False
    demand_denied: bool = False
    reach: int = 0
    """The most it could get now, if every neighbour gave up all it can."""
    bound: int = 0
    """The same if only settings stood in the way: no waiting gets it more."""
    usable: int = 0
    """What its own limit and the budget allow."""
    command: int = 0
    """The number of the last command that this verdict reflects."""
    trim: int = 0
    """The number of the last command that asked for the cache to be dropped."""
    alone: bool = False
    """No other row is on the device."""


def judge(
    row: Row, neighbours: Sequence[Row], plan: policy.Plan, command: int, trim: int
) -> Verdict:
    rows, target = [row, *neighbours], plan.targets[row.id]
    # A claim reads the rows again, and may have found a newcomer.
    known = [other for other in neighbours if other.id in plan.targets]
    return Verdict(
        held=row.held,
        target=target,
        keep=policy.may_keep(row, known, plan),
        wish_denied=target < row.wanted,
        demand_denied=target < row.demand,
        reach=policy.within_reach(row, policy.as_they_stand(rows, row.beat), plan.pool),
        bound=policy.within_reach(row, rows, policy.budget(rows)),
        usable=policy.within_reach(row, [], policy.budget(rows)),
        command=command,
        trim=trim,
        # Not by engine: data-parallel ranks on one device compete as any neighbours do.
        alone=not neighbours,
    )
