"""What all commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from kvcached.errors import KvcachedError, SettingError


@contextmanager
def errors_as_exit_codes() -> Iterator[None]:
    """2 for a mistake in what was asked, 1 for what could not be done."""
    try:
        yield
    except KvcachedError as error:
        print(f"kvctl: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, SettingError) else 1) from None
