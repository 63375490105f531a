"""kvctl's commands for serving several models behind one endpoint."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kvcached.cli.common import errors_as_exit_codes

app = typer.Typer()

Name = Annotated[str, typer.Argument(help="The model's name at the endpoint.", show_default=False)]
Server = Annotated[
    Path | None,
    typer.Option("--file", "-f", help="The file of the server to ask, if several are running."),
]


def _call(file: Path | None, command: str, **arguments: Any) -> Any:
    from kvcached.serve import rendezvous

    with errors_as_exit_codes():
        return rendezvous.call(file, command, **arguments)


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        print(f"kvctl: {warning}", file=sys.stderr)


@app.command()
def serve(
    file: Annotated[Path, typer.Argument(help="A YAML file of models.", show_default=False)],
    check: Annotated[bool, typer.Option("--check", help="Validate the file and stop.")] = False,
) -> None:
    """Serve the models in a file behind one OpenAI-compatible endpoint."""
    from kvcached import extras

    with errors_as_exit_codes():
        extras.require("serve")
        from kvcached.serve import server

        if not check:
            server.serve(file)
            return
        config, _ = server.check(file)
        print(f"The file is valid. It serves on {config.listen}:")
        for name, spec in config.models.items():
            given = spec.model_dump(exclude_defaults=True, exclude={"env", "triton_config"})
            print(f"  {name}: {json.dumps(given, ensure_ascii=False)}")


@app.command()
def add(
    name: Name,
    model: Annotated[str, typer.Argument(help="As for `vllm serve`.", show_default=False)],
    args: Annotated[list[str] | None, typer.Argument(help="vLLM's arguments, after `--`.")] = None,
    floor: Annotated[str | None, typer.Option(help="KV bytes that it can always get.")] = None,
    limit: Annotated[str | None, typer.Option(help="KV bytes that it may never pass.")] = None,
    weight: Annotated[str | None, typer.Option(help="Its share under contention.")] = None,
    devices: Annotated[str | None, typer.Option(help="GPU numbers, such as 0,1.")] = None,
    replicas: Annotated[int, typer.Option(help="How many engines to run.")] = 1,
    env: Annotated[list[str] | None, typer.Option(help="NAME=VALUE, for its engines.")] = None,
    sleep_after: Annotated[str | None, typer.Option(help="Idle seconds before it sleeps.")] = None,
    triton_config: Annotated[str | None, typer.Option(help="A Triton config.pbtxt.")] = None,
    file: Server = None,
) -> None:
    """Add a model to a running `kvctl serve`, and wait until it is ready."""
    if any("=" not in pair for pair in env or ()):
        raise typer.BadParameter("use NAME=VALUE.", param_hint="--env")
    spec = {
        "model": model,
        "args": args,
        "floor": floor,
        "limit": limit,
        "weight": weight,
        "devices": devices,
        "replicas": replicas,
        "env": dict(pair.split("=", 1) for pair in env or ()),
        "sleep_after": sleep_after,
        "triton_config": triton_config,
    }
    _warn(_call(file, "add", name=name, spec=spec, folder=str(Path.cwd())))
    print(f"{name} is ready.")


@app.command()
def remove(name: Name, file: Server = None) -> None:
    """Stop serving a model, once its requests have finished."""
    _call(file, "remove", name=name)
    print(f"{name} is removed.")


@app.command()
def sleep(name: Name, file: Server = None) -> None:
    """Put a served model to sleep, once its requests have finished."""
    _call(file, "sleep", name=name)
    print(f"{name} is asleep. A request wakes it.")


@app.command()
def wake(name: Name, file: Server = None) -> None:
    """Wake a served model ahead of its next request."""
    _call(file, "wake", name=name)
    print(f"{name} is awake.")


@app.command()
def reload(file: Server = None) -> None:
    """Have a running `kvctl serve` read its file again."""
    _warn(_call(file, "reload"))
    print("Reloaded.")


@app.command()
def status(
    file: Server = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object.")] = False,
) -> None:
    """Show the engines of a running `kvctl serve`."""
    answer = _call(file, "status")
    if as_json:
        print(json.dumps(answer, indent=2))
        return
    print(f"{answer['status']} on http://{answer['listen']}")
    for engine in answer["engines"]:
        line = "  {name}: {state}, {in_flight} in flight, {queued} queued, {restarts} restarts"
        print(line.format(**engine), f"({engine['error'] or engine['log']})")
