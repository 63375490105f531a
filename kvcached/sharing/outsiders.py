"""How much of a device is used by anything that the ledger does not count.

That is other processes, a dead tenant until the device has freed its memory, and the tenants' own
contexts and libraries.
"""

from collections import deque
from collections.abc import Sequence

from kvcached.sharing.row import Row

LASTING = 0.5
"""Seconds that growth must last before anyone sheds cache for it."""
NOISE = 1 / 400
"""The share of the device by which a reading must differ to count as a change."""


class Outsiders:
    """Rows and device are not read at one instant, so there are two estimates."""

    def __init__(self) -> None:
        self.lasting = 0
        """Never too high for long enough to cost a tenant its cache."""
        self.at_most = 0
        """Never too low: for judging claims."""
        self._recent: deque[tuple[float, int]] = deque()

    def measure(self, rows: Sequence[Row], total: int, free: int, now: float) -> None:
        beyond_fixed = total - free - sum(row.fixed_resident for row in rows)
        # Claimed memory may have been taken since the rows were written.
        arriving = sum(r.fixed - r.fixed_resident for r in rows if r.state == "waking")
        self._recent.append((now, max(0, beyond_fixed - arriving - sum(r.held for r in rows))))
        while len(self._recent) > 1 and self._recent[1][0] <= now - LASTING:
            self._recent.popleft()
        lowest = min(size for _, size in self._recent)
        noise = int(total * NOISE)
        if abs(lowest - self.lasting) > noise or len(self._recent) == 1:
            self.lasting = lowest
        self.at_most = max(self.lasting, beyond_fixed - sum(row.used for row in rows) - noise)

    def adopt(self, rows: Sequence[Row]) -> None:
        """Take the neighbours' word: a process that has no context yet cannot ask the device."""
        self.lasting = self.at_most = max((row.outsiders or 0 for row in rows), default=0)
