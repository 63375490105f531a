"""Who gets a device's memory. Pure functions of the ledger's rows.

Every tenant works out the same targets from the same rows. One that holds more than its target
gives the excess back, and one that holds less claims what has become free. Nobody gives orders.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvcached.sharing.row import Row

STOPPED_AFTER = 3.0
"""Seconds of silence after which a tenant is no longer expected to give anything back."""
COLDER_BY = 1.5
COLDER_SECONDS = 1.0
"""How much colder a neighbour's cache must be before it pays for ours. Without this margin, two
busy tenants would pass the same memory to and fro."""


@dataclass(frozen=True)
class Plan:
    targets: dict[str, int]
    """KV bytes by row id."""
    admitted: frozenset[str]
    """Rows whose wish for more fixed bytes the targets make room for."""
    pool: int
    """KV bytes for all tenants together."""
    live: dict[str, int]
    """The shares of the requests that there are, with nothing set aside for those to come."""


def is_stopped(row: Row, now: float) -> bool:
    return now - row.beat > STOPPED_AFTER


def is_starting(row: Row, now: float) -> bool:
    """Whether it is loading or warming up, and waits for nobody."""
    waiting = row.fixed != row.fixed_wanted or row.firm is not None or is_stopped(row, now)
    return row.state == "starting" and row.fixed > 0 and not waiting


def settled(rows: Sequence[Row]) -> list[Row]:
    """A start-up's allowance is soon given back, so only what it has resident counts."""
    return [row.but(fixed=0) if row.state == "starting" else row for row in rows]


def budget(rows: Sequence[Row]) -> float:
    return min((row.budget for row in rows if row.budget is not None), default=math.inf)


def beyond_holds(rows: Sequence[Row], outsiders: int) -> int:
    """The outsiders' bytes that no hold has made room for already."""
    holds = [row for row in rows if row.hold]
    gained = outsiders - min((row.baseline for row in holds), default=outsiders)
    return outsiders - max(0, min(gained, sum(row.hold for row in holds)))


def device_room(rows: Sequence[Row], outsiders: int) -> int:
    """What the device has for KV caches, after outsiders and all fixed bytes."""
    fixed = sum(max(row.fixed, row.fixed_resident) for row in rows)
    return min(row.ceiling for row in rows) - beyond_holds(rows, outsiders) - fixed


def within_reach(row: Row, rows: Sequence[Row], pool: float) -> int:
    """The most that `row` could use for requests if its neighbours gave up all they can."""
    others = sum(other.guaranteed for other in rows if other.id != row.id)
    return _capped(row, int(min(pool - others, row.ceiling)))


def plan(rows: Sequence[Row], outsiders: int, now: float) -> Plan:
    """Floors first, then live demand by turn and by weight, then cache from hottest to coldest."""
    # An engine's ranks agree on the first two, so engines take turns in one order on every device.
    rows = sorted(as_they_stand(rows, now), key=lambda row: (row.since, row.engine, row.id))
    room, admitted = _admit_fixed(rows, device_room(rows, outsiders))
    pool = int(min(room, budget(rows)))
    live, padded = _share_live(rows, pool), _with_usual_demand(rows, pool)
    targets = dict(live) if padded is None else _share_live(padded, pool)
    _share_cache(rows, targets, pool - sum(targets.values()), now)
    return Plan(targets, admitted, pool, live)


def may_keep(row: Row, neighbours: Sequence[Row], made: Plan) -> int:
    """What the running requests of `row` may go on using. Beyond its target they only delay what
    a neighbour would like to have ready, so they finish and are not preempted."""
    ready = (min(r.held, made.targets[r.id]) - made.live[r.id] for r in neighbours)
    return max(made.targets[row.id], made.live[row.id] - sum(max(0, size) for size in ready))


def as_they_stand(rows: Sequence[Row], now: float) -> list[Row]:
    """The rows, with what cannot be given up now in `base`, and provisional claims undone."""
    return [_as_it_stands(row, now) for row in rows]


def _as_it_stands(row: Row, now: float) -> Row:
    if is_stopped(row, now):
        return row.without_wishes().but(base=row.held)
    if row.firm is not None and row.fixed > row.firm:
        row = row.but(fixed=row.firm)
    return row.but(base=row.pinned) if row.pinned > row.base else row


def _capped(row: Row, size: int) -> int:
    for bound in (row.limit, row.capacity):
        if bound is not None:
            size = min(size, bound)
    return max(size, row.base)


def _admit_fixed(rows: Sequence[Row], room: int) -> tuple[int, frozenset[str]]:
    """Let tenants start or wake, as long as every request that is under way can still finish."""
    kept = sum(row.guaranteed for row in rows)
    kept += max(0, *(row.need - row.guaranteed for row in rows))
    admitted = set()
    for row in rows:
        extra = row.fixed_wanted - max(row.fixed, row.fixed_resident)
        if row.fixed_wanted > row.fixed and (extra <= 0 or room - extra >= kept):
            room -= max(extra, 0)
            admitted.add(row.id)
    return room, frozenset(admitted)


def _with_usual_demand(rows: Sequence[Row], pool: int) -> list[Row] | None:
    """A tenant that keeps within its share has up to half of it ready, even while a neighbour's
    requests queue. Otherwise each of its own would wait for that neighbour's steps."""
    weights = sum(row.weight for row in rows if row.usual or row.demand > row.base)
    ready = {
        row.id: min(row.usual, row.wanted, int(share) // 2)
        for row in rows
        if row.usual and row.usual <= (share := pool * row.weight / weights)
    }
    if not ready:
        return None
    return [row.but(demand=max(row.demand, ready.get(row.id, 0))) for row in rows]


def _share_live(rows: Sequence[Row], pool: int) -> dict[str, int]:
    # Unused floors are set aside too: they may be lent as cache, but not to running requests.
    shares = _fill(rows, {r.id: r.base for r in rows}, {r.id: r.floor for r in rows}, pool)
    left = pool - sum(shares.values())
    for row in rows:
        # A request larger than its tenant's share runs when its turn comes.
        if 0 < (extra := _capped(row, row.need) - shares[row.id]) <= left:
            shares[row.id] += extra
            left -= extra
    shares = _fill(rows, shares, {row.id: _capped(row, row.demand) for row in rows}, pool)
    return {row.id: min(shares[row.id], _capped(row, row.wanted)) for row in rows}


def _fill(
    rows: Sequence[Row], low: dict[str, int], high: dict[str, int], pool: int
) -> dict[str, int]:
    """Raise each row from `low` towards `high`, to one level per unit of weight."""
    open_rows = [row for row in rows if high[row.id] > low[row.id]]
    corners = [(low[row.id] / row.weight, row.weight) for row in open_rows]
    corners += [(high[row.id] / row.weight, -row.weight) for row in open_rows]
    left = pool - sum(low.values())
    if left <= 0 or left >= sum(high[row.id] - low[row.id] for row in open_rows):
        return low | {row.id: high[row.id] for row in open_rows if left > 0}
    level = rising = poured = 0.0
    for corner, weight in sorted(corners):
        if poured + rising * (corner - level) >= left:
            level += (left - poured) / rising
            break
        poured += rising * (corner - level)
        level, rising = corner, rising + weight
    shares = dict(low)
    for row in open_rows:
        # Bounded by what is left, since the level is only as exact as a float.
        extra = min(max(0, min(int(level * row.weight), high[row.id]) - low[row.id]), left)
        shares[row.id] += extra
        left -= extra
    return shares


def _share_cache(rows: Sequence[Row], targets: dict[str, int], left: int, now: float) -> None:
    # A tenant that is short of live memory would run requests in what it was lent as cache.
    parts = [
        (age, row.id, size)
        for row in rows
        if targets[row.id] >= _capped(row, row.demand)
        for age, size in _cache_by_age(row, targets[row.id], now)
    ]
    for _, row_id, size in sorted(parts):
        if left <= 0:
            return
        targets[row_id] += min(size, left)
        left -= size


def _cache_by_age(row: Row, start: int, now: float) -> Iterator[tuple[float, int]]:
    """Age and size of each part of what `row` has or wants above `start` bytes."""
    top = _capped(row, row.wanted)
    # Room to map ahead saves the coldest cache from eviction, so it is worth as much as that.
    ahead = (row.cache[-1][0] if row.cache else now, top)
    end = row.demand
    for last_used, size in (*row.cache, ahead):
        end = min(end + size, top)
        age = max(0.0, now - last_used)
        if (kept := min(end, row.held) - start) > 0:
            yield age, kept
        if (gained := end - max(start, row.held)) > 0:
            yield age * COLDER_BY + COLDER_SECONDS, gained
        start = max(start, end)
    # Memory that holds nothing stays put until someone has a use for it.
    if (blank := _capped(row, row.held) - start) > 0:
        yield math.inf, blank
