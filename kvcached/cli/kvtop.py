"""kvtop: who holds each device's memory, as it changes."""

import typer

from kvcached.cli import live
from kvcached.cli.common import Interval, Times, errors_as_exit_codes
from kvcached.cli.dashboard import Dashboard
from kvcached.sharing.row import Row

app = typer.Typer(pretty_exceptions_enable=False)


@app.command()
def kvtop(interval: Interval = 0.5, times: Times = None) -> None:
    """Show who holds each device's memory. Ctrl-C ends it."""
    dashboard = Dashboard()

    def render(rows: list[Row]) -> Dashboard:
        dashboard.sample(rows)
        return dashboard

    with errors_as_exit_codes("kvtop"):
        live.show(render, interval, times)
