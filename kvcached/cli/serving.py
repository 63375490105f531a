"""kvctl's commands for serving several models behind one endpoint."""

import typer

app = typer.Typer()
