"""Each device's memory as a stacked bar, with its tenants and their recent history."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, cycle, pairwise
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from kvcached.cli.tables import short_device
from kvcached.errors import Unsupported
from kvcached.memory import gauge
from kvcached.sharing import policy
from kvcached.sharing.control import TenantInfo, summarize
from kvcached.sharing.row import Row
from kvcached.sizes import format_size

# Kinds differ by glyph and tenants by colour, so that the bar can be read without colour too.
FIXED, LIVE, CACHED, OTHER, FREE = "█", "▓", "░", "#", "·"
COLOURS = ("cyan", "magenta", "yellow", "green", "blue", "red")
SPARKS = " ▁▂▃▄▅▆▇█"
HISTORY = 240
NARROW = 72


class _Panel(NamedTuple):
    key: str
    name: str
    total: int
    free: int | None
    budget: float
    tenants: list[TenantInfo]


class Dashboard:
    def __init__(self) -> None:
        self._panels: list[_Panel] = []
        self._history: dict[tuple[str, str], deque[int]] = {}

    def sample(self, rows: list[Row]) -> None:
        by_device: dict[str, list[Row]] = defaultdict(list)
        with suppress(Unsupported):
            by_device.update({key: [] for key in gauge.gpu_keys()})
        for row in rows:
            by_device[row.device].append(row)
        self._panels = [_panel(key, its) for key, its in (by_device or {"host": []}).items()]
        before, self._history = self._history, {}
        for panel in self._panels:
            for tenant in panel.tenants:
                key = panel.key, tenant.ipc
                self._history[key] = before.get(key, deque(maxlen=HISTORY))
                self._history[key].append(tenant.used_bytes)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = options.max_width
        for panel in self._panels:
            title = Text(panel.name, "bold")
            facts = [format_size(panel.total)]
            if panel.key != "host":
                facts.insert(0, short_device(panel.key))
            facts.append(
                "free unknown" if panel.free is None else f"{format_size(panel.free)} free"
            )
            if panel.budget < panel.total:
                facts.append(f"KV budget {format_size(int(panel.budget))}")
            yield Text.assemble(title, "  ", (", ".join(facts), "dim"))
            yield _bar(list(_parts(panel)), width)
            yield self._table(panel, width) if panel.tenants else Text("No tenants.", "dim")
            yield Text()
        legend = {FIXED: "fixed", LIVE: "live", CACHED: "cached", OTHER: "other", FREE: "free"}
        yield Text("  ".join(f"{glyph} {label}" for glyph, label in legend.items()), "dim")

    def _table(self, panel: _Panel, width: int) -> Table:
        wide = width >= NARROW
        headings = ["state", "fixed", "live", "cached"] if wide else ["live", "cached"]
        name_width = min(max(4, *(len(each.ipc) for each in panel.tenants)), width // 4)
        spark_width = max(1, width - name_width - 12 * len(headings) - 2)
        table = Table(box=None, pad_edge=False, header_style="dim")
        table.add_column("name", width=name_width, no_wrap=True)
        for heading in headings:
            table.add_column(heading, justify="left" if heading == "state" else "right", width=10)
        table.add_column("KV history", width=spark_width, no_wrap=True, overflow="crop")
        histories = [list(self._history[panel.key, t.ipc])[-spark_width:] for t in panel.tenants]
        highest = max(1, *map(max, histories))
        for tenant, history, colour in zip(panel.tenants, histories, cycle(COLOURS)):
            cells = [format_size(tenant.live_bytes), format_size(tenant.cached_bytes)]
            if wide:
                cells = [tenant.state, format_size(tenant.fixed_bytes), *cells]
            spark = "".join(SPARKS[-(-size * (len(SPARKS) - 1) // highest)] for size in history)
            table.add_row(Text(tenant.ipc, colour), *cells, Text(spark, colour))
        return table


def _panel(key: str, rows: list[Row]) -> _Panel:
    tenants, budget = summarize(rows), policy.budget(rows)
    try:
        name, total, free = gauge.read(key)
    except Unsupported:
        return _Panel(
            key, "GPU", max((r.device_bytes for r in rows), default=1), None, budget, tenants
        )
    # Activation headroom is free on the device, but it is not there for the taking.
    headroom = sum(max(0, row.fixed - row.hold - row.fixed_resident) for row in rows)
    claimed = sum(row.fixed + row.used for row in rows)
    return _Panel(key, name, total, max(0, min(free - headroom, total - claimed)), budget, tenants)


def _parts(panel: _Panel) -> Iterator[tuple[int, str, str]]:
    left = panel.total
    for tenant, colour in zip(panel.tenants, cycle(COLOURS)):
        live = min(tenant.live_bytes, tenant.used_bytes)
        yield tenant.fixed_bytes, FIXED, colour
        yield live, LIVE, colour
        # With the blank blocks, which are as readily given up.
        yield tenant.used_bytes - live, CACHED, colour
        left -= tenant.fixed_bytes + tenant.used_bytes
    free = max(0, left) if panel.free is None else panel.free
    yield max(0, left - free), OTHER, "bright_black"
    yield free, FREE, "bright_black"


def _bar(parts: list[tuple[int, str, str]], width: int) -> Text:
    total = max(1, sum(size for size, _, _ in parts))
    edges = [round(end * width / total) for end in accumulate((p[0] for p in parts), initial=0)]
    cells = [high - low for low, high in pairwise(edges)]
    return Text.assemble(
        *((glyph * n, colour) for n, (_, glyph, colour) in zip(cells, parts, strict=True))
    )
