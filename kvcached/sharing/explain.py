"""Words for why memory cannot be had."""

from collections.abc import Sequence

from kvcached.sharing import policy
from kvcached.sharing.ledger import Snapshot
from kvcached.sharing.row import Row
from kvcached.sizes import format_size

_MOST_NAMED = 6


def holders(own: Row, snapshot: Snapshot, outsiders: int, now: float) -> str:
    """Who holds the device's memory, and the way out."""
    rows = [own, *snapshot.rows]
    others = sorted(snapshot.rows, key=lambda row: row.fixed + row.held, reverse=True)
    facts = [_holding(row, now) for row in others[:_MOST_NAMED]]
    if len(others) > _MOST_NAMED:
        facts.append(f"{len(others) - _MOST_NAMED} smaller tenants hold the rest")
    facts += [f"the live tenant behind {path} cannot be read" for path in snapshot.unreadable]
    if outsiders := policy.beyond_holds(rows, outsiders):
        facts.append(f"other processes and contexts use {format_size(outsiders)}")
    facts.append(f"tenants may fill {format_size(min(row.ceiling for row in rows))} in all")
    if any(row.budget is not None for row in rows):
        facts.append(f"the KV budget is {format_size(int(policy.budget(rows)))}")
    if own.limit is not None:
        facts.append(f"the limit of {own.name} is {format_size(own.limit)}")
    return f"On {own.device}, {'; '.join(facts)}. See `kvctl list`, and `kvctl limit NAME SIZE`."


def floors_that_do_not_fit(rows: Sequence[Row], room: int) -> str:
    """The complaint if what `rows` are guaranteed exceeds `room` or the budget, or else nothing."""
    room = int(min(room, policy.budget(rows)))
    if sum(row.guaranteed for row in rows) <= max(room, 0):
        return ""
    each = ", ".join(f"{row.name} {format_size(row.guaranteed)}" for row in rows[:_MOST_NAMED])
    return (
        f"the floors and smallest chunks on {rows[0].device} ({each}) do not fit in the "
        f"{format_size(max(room, 0))} that there is for KV caches. Lower a floor, or raise "
        "KVCACHED_BUDGET."
    )


def _holding(row: Row, now: float) -> str:
    who = f"{row.name} (pid {row.pid}{', stopped' if policy.is_stopped(row, now) else ''})"
    text = f"{who} holds {format_size(row.fixed)} fixed and {format_size(row.held)} of KV"
    if row.live:
        text += f", {format_size(row.live)} of it in use"
    if row.floor:
        text += f", with a floor of {format_size(row.floor)}"
    return text
