"""kvctl: see and steer the tenants of this machine's devices."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from kvcached.cli import serving
from kvcached.cli.common import errors_as_exit_codes
from kvcached.sharing import control
from kvcached.sharing.control import TenantInfo

app = typer.Typer(
    help="See and steer the tenants that share this machine's devices. "
    "KVCACHED_DIR chooses the ledger.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.add_typer(serving.app)

Name = Annotated[str, typer.Argument(help="A name from `kvctl list`.", show_default=False)]
SizeText = Annotated[str, typer.Argument(metavar="SIZE", help="Such as 512M, 2GiB or 25%.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one object per tenant and device.")]
Timeout = Annotated[float, typer.Option(min=0, help="Seconds to wait for the effect.")]


def _show(tenants: list[TenantInfo], as_json: bool) -> None:
    if as_json:
        print(json.dumps([asdict(tenant) for tenant in tenants], indent=2))
    elif not tenants:
        print("No tenants are running.")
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
