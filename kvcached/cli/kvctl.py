"""kvctl: see and steer the tenants of this machine's devices."""

import json
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

import typer

from kvcached.cli import serving
from kvcached.cli.common import Interval, Times, errors_as_exit_codes
from kvcached.errors import KvcachedError
from kvcached.sharing import control
from kvcached.sharing.control import TenantInfo

app = typer.Typer(
    help="See and steer the tenants that share this machine's devices. "
    "KVCACHED_DIR chooses the ledger.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.add_typer(serving.app)


def _complete_name(incomplete: str) -> list[str]:
    with suppress(KvcachedError):
        return sorted({each.ipc for each in control.tenants() if each.ipc.startswith(incomplete)})
    return []


Name = Annotated[
    str, typer.Argument(help="A name from `kvctl list`.", autocompletion=_complete_name)
]
SizeText = Annotated[str, typer.Argument(metavar="SIZE", help="Such as 512M, 2GiB or 25%.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one object per tenant and device.")]
Timeout = Annotated[float, typer.Option(min=0, help="Seconds to wait for the effect.")]


def _show(tenants: list[TenantInfo], as_json: bool) -> None:
    if as_json:
        print(json.dumps([asdict(tenant) for tenant in tenants], indent=2))
    else:
        from rich.console import Console

        from kvcached.cli.tables import tenant_table

        # A pipe gets whole lines, however long.
        Console(width=None if sys.stdout.isatty() else 1000).print(tenant_table(tenants))


@app.command("list")
def list_(as_json: AsJson = False) -> None:
    """Show who holds how much."""
    with errors_as_exit_codes():
        _show(control.tenants(), as_json)


@app.command()
def watch(interval: Interval = 1.0, times: Times = None, as_json: AsJson = False) -> None:
    """Show the list again and again. With --json, print a line each time."""
    from kvcached.cli import live
    from kvcached.cli.tables import tenant_table

    with errors_as_exit_codes(), suppress(KeyboardInterrupt):
        if not as_json:
            return live.show(lambda rows: tenant_table(control.summarize(rows)), interval, times)
        for rows in live.samples(interval, times):
            print(json.dumps([asdict(each) for each in control.summarize(rows)]), flush=True)


@app.command()
def limit(
    name: Name, size: SizeText, timeout: Timeout = control.TIMEOUT, as_json: AsJson = False
) -> None:
    """Cap a tenant's KV cache, and wait until it fits. `none` lifts the cap."""
    with errors_as_exit_codes():
        _show(control.set_limit(name, size, timeout), as_json)


@app.command()
def limit_percent(
    name: Name,
    percent: Annotated[str, typer.Argument(metavar="PCT", help="From 0 to 100.")],
    timeout: Timeout = control.TIMEOUT,
    as_json: AsJson = False,
) -> None:
    """Cap a tenant's KV cache at a share of its device."""
    limit(name, f"{percent.strip().removesuffix('%')}%", timeout, as_json)


@app.command()
def floor(
    name: Name, size: SizeText, timeout: Timeout = control.TIMEOUT, as_json: AsJson = False
) -> None:
    """Set the KV bytes that a tenant can always get."""
    with errors_as_exit_codes():
        _show(control.set_floor(name, size, timeout), as_json)


@app.command()
def weight(
    name: Name,
    value: Annotated[str, typer.Argument(metavar="WEIGHT", help="A number above 0.")],
    timeout: Timeout = control.TIMEOUT,
    as_json: AsJson = False,
) -> None:
    """Set a tenant's share under contention."""
    with errors_as_exit_codes():
        _show(control.set_weight(name, value, timeout), as_json)


@app.command()
def trim(name: Name, timeout: Timeout = control.TIMEOUT, as_json: AsJson = False) -> None:
    """Have a tenant drop its prefix cache and give the memory back."""
    with errors_as_exit_codes():
        _show(control.trim(name, timeout), as_json)


@app.command()
def hold(
    size: SizeText,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    device: Annotated[
        str | None, typer.Option(help="cpu or cuda:N.", show_default="cuda:0, or else cpu")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What `kvctl list` calls it.")] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0, max=86400, help="Seconds to wait for the room.")
    ] = None,
) -> None:
    """Make room for a job that knows nothing of kvcached, run it, and exit as it does."""
    from kvcached.cli.hold import run_held

    with errors_as_exit_codes():
        status = run_held(size, command, device, name, timeout)
    raise typer.Exit(status)


@app.command()
def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print one object per finding.")] = False,
) -> None:
    """Check the driver, the ledger and vLLM, and say how to fix what is wrong."""
    from rich.console import Console
    from rich.text import Text

    from kvcached.cli.doctor import FAILED, NOTE, OK, examine

    console, findings = Console(soft_wrap=True), []
    for finding in examine():
        findings.append(finding)
        if not as_json:
            colour = {OK: "green", NOTE: "yellow", FAILED: "red"}[finding.status]
            words = f"{finding.check:9} {finding.detail} {finding.fix}".rstrip()
            console.print(Text.assemble((f"{finding.status:7}", colour), words))
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    raise typer.Exit(any(finding.status == FAILED for finding in findings))
