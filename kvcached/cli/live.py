"""Showing the ledger again and again."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import count

from rich.console import Console, RenderableType
from rich.live import Live

from kvcached.sharing import control
from kvcached.sharing.row import Row


def samples(interval: float, times: int | None) -> Iterator[list[Row]]:
    with closing(control.open_ledger()) as reader:
        for index in count() if times is None else range(times):
            time.sleep(interval if index else 0)
            yield control.read_rows(reader)


def show(render: Callable[[list[Row]], RenderableType], interval: float, times: int | None) -> None:
    """In place on a terminal, and one after another elsewhere. Ctrl-C ends it."""
    console = Console()
    with suppress(KeyboardInterrupt):
        if not console.is_terminal or times == 1:
            for rows in samples(interval, times):
                console.print(render(rows))
            return
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for rows in samples(interval, times):
                live.update(render(rows), refresh=True)
