"""Claiming fixed bytes on all of an engine's devices, or on none.

The devices may be on different hosts, so ranks do not read each other's rows: they vote, in rounds.
Until the last round a claim is provisional. Ranks take nothing while one of them has no room, and
every ledger ranks provisional claims in the same order, so two engines never wait on each other.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from kvcached.errors import KvcachedError, OutOfMemory

if TYPE_CHECKING:
    from kvcached.sharing.member import Member

Gather = Callable[[Any], list[Any]]
"""Every rank calls it with a value fit for JSON, and gets all the values, in the order of ranks."""

ROUND = 0.2
"""Seconds that a rank waits for its bytes before it votes again."""


class Vote(NamedTuple):
    holds: bool
    fits: bool
    """The device has the room, once cache and younger provisional claims have given way."""
    error: str = ""


def asks(own: Vote, votes: Sequence[Vote]) -> bool:
    """Whether a rank asks for its bytes in the next round."""
    # Asking where there is no room takes nothing, and shows `kvctl serve` whom to put to sleep.
    return all(vote.fits for vote in votes) or not (own.fits or own.holds)


def claim(member: "Member", size: int, gather: Gather, longest: float, what: str) -> None:
    """Return on all ranks once each holds its `size`, or raise on all and keep nothing new."""
    firm = min(size, member.row.fixed)
    member.update(fixed_wanted=firm)
    member.update(since=min(gather(time.time())), firm=firm)
    began = patient_since = time.monotonic()
    asking = False
    try:
        while True:
            vote = _take_round(member, size, size if asking else firm)
            now = time.monotonic()
            if member.neighbour_is_starting() and now < began + longest:
                patient_since = now
            if asking and not vote.holds and now > patient_since + member.timeout:
                vote = vote._replace(error=member.waited_in_vain(what, member.timeout))
            votes = [Vote(*each) for each in gather(vote)]
            if all(each.holds for each in votes):
                return
            for each in votes:
                if each.error:
                    raise OutOfMemory(each.error)
            asking = asks(vote, votes)
    except BaseException:
        member.update(fixed_wanted=firm)
        raise
    finally:
        member.update(firm=None)


def _take_round(member: "Member", size: int, wanted: int) -> Vote:
    member.update(fixed_wanted=wanted)
    try:
        member.await_verdict()
        with suppress(OutOfMemory):
            member.wait(lambda: member.row.fixed == wanted, "its bytes", ROUND)
    except KvcachedError as error:
        # The other ranks are waiting for a vote.
        return Vote(False, False, str(error))
    return Vote(member.row.fixed == size, member.would_admit(size))
