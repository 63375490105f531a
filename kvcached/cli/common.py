"""What all commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from kvcached.errors import KvcachedError, SettingError

Interval = Annotated[float, typer.Option(min=0.05, max=3600, help="Seconds between updates.")]
Times = Annotated[int | None, typer.Option("--count", "-n", min=1, help="Stop after this many.")]


@contextmanager
def errors_as_exit_codes(program: str = "kvctl") -> Iterator[None]:
    """2 for a mistake in what was asked, 1 for what could not be done."""
    try:
        yield
    except KvcachedError as error:
        print(f"{program}: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, SettingError) else 1) from None
