"""A row of the ledger: what one process holds of one device, and what it would like."""

import functools
import json
import zlib
from dataclasses import dataclass, field
from typing import Any

from kvcached.errors import LedgerError

FORMAT = 2
PAGE = 4096
"""A row is one page, rewritten in place, so a full tmpfs cannot stop a tenant from publishing."""

_MAGIC = b"kvcached-row"


class OtherFormat(LedgerError):
    """The row was written by another version of kvcached."""


@dataclass(frozen=True)
class Row:
    """Sizes are bytes, and times are `time.time()`. KV bytes exclude fixed ones."""

    id: str
    device: str = ""
    name: str = ""
    engine: str = ""
    """Shared by the ranks of one tenant."""
    joining: bool = False
    """The name is only a bid, which is withdrawn if another tenant has it."""
    pid: int = 0
    """For people to read. Identity and life come from the row's file lock."""
    state: str = "starting"
    beat: float = field(default=0.0, compare=False)

    # Settings. The smallest ceiling and budget among the live rows of a device hold for all.
    device_bytes: int = 0
    ceiling: int = 0
    budget: int | None = None
    floor: int = 0
    limit: int | None = None
    weight: float = 1.0
    capacity: int | None = None
    """KV bytes that the tenant has addresses for."""

    # Claims.
    fixed: int = 0
    firm: int | None = None
    """Set while ranks claim together: the part of `fixed` that is not provisional."""
    held: int = 0
    hold: int = 0
    """The part of `fixed` that is room for memory which others allocate."""
    baseline: int = 0
    """The outsiders' bytes when the hold began. What they gain after that fills the hold."""

    # Wishes, from the most pressing to the least. Each includes those before it.
    fixed_wanted: int = 0
    base: int = 0
    """KV bytes that the tenant keeps for as long as it lives."""
    pinned: int = 0
    """KV bytes that it cannot give up for now."""
    need: int = 0
    """What it takes to run the largest request at all."""
    demand: int = 0
    """What running and blocked requests would use."""
    usual: int = 0
    """What it has lately needed at its busiest, with room for more. May exceed `wanted`."""
    wanted: int = 0
    """Demand, cache and a little to map ahead."""
    since: float = 0.0
    """When the turn of `need`, or the wait for `fixed_wanted`, began."""
    cache: tuple[tuple[float, int], ...] = ()
    """Time of last use and size of each part of the cache, hottest first."""

    # Measurements.
    fixed_resident: int = field(default=0, compare=False)
    used: int = 0
    live: int = 0
    cached: int = 0
    outsiders: int | None = field(default=None, compare=False)
    metrics: dict[str, Any] = field(default_factory=dict, compare=False)

    # Answers to `kvctl`.
    answers: tuple[tuple[str, int, str], ...] = ()
    """The latest commands: their id, their number in order of arrival, and an error if any."""
    applied: int = 0
    """The number of the last command that has had its full effect."""

    @property
    def guaranteed(self) -> int:
        return max(self.base, self.floor)

    def but(self, **fields: Any) -> "Row":
        """As `dataclasses.replace`, ten times as fast: a claim calls it for every row."""
        row = object.__new__(Row)
        vars(row).update(vars(self), **fields)
        return row

    def without_wishes(self) -> "Row":
        return self.but(fixed_wanted=0, base=0, need=0, demand=0, usual=0, wanted=0, cache=())

    def encode(self) -> bytes:
        values = vars(self) | {"beat": 0}
        text = json.dumps(values, separators=(",", ":"), ensure_ascii=False)
        # Apart, so that a reader need not parse a row of which only the beat is new.
        body = f"{self.beat!r} {text}".encode()
        page = b"%s %d %08x %s\n" % (_MAGIC, FORMAT, zlib.crc32(body), body)
        if len(page) > PAGE:
            raise ValueError(f"a row of {len(page)} bytes does not fit in its page")
        return page.ljust(PAGE)

    @staticmethod
    def decode(page: bytes) -> "Row":
        """Raises ValueError if the page is damaged, or was read while it was being written."""
        magic, version, checksum, body = page.partition(b"\n")[0].split(b" ", 3)
        if magic == _MAGIC and int(version) != FORMAT:
            raise OtherFormat(f"format {int(version)}, where this version reads {FORMAT}")
        if magic != _MAGIC or int(checksum, 16) != zlib.crc32(body):
            raise ValueError("bad checksum")
        beat, text = body.split(b" ", 1)
        return _parse(text).but(beat=float(beat))


@functools.lru_cache(512)
def _parse(text: bytes) -> Row:
    values = json.loads(text)
    for key in ("cache", "answers"):
        values[key] = tuple(map(tuple, values[key]))
    return Row(**values)
