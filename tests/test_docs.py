"""The manual's examples run, and what it names exists."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
import yaml

import kvcached
from kvcached import settings
from kvcached.cli.kvctl import app
from kvcached.serve import config, gateway
from tests.serve.harness import KVCTL, serving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "patches/README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def read(name):
    return (ROOT / "docs" / name).read_text()


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


def code(page):
    """Each line of a block, and each span of code in the prose."""
    parts = re.split(r"^```.*\n?", page.read_text(), flags=re.M)
    spans = [span for prose in parts[::2] for span in re.findall(r"`([^`]+)`", prose)]
    return [*(" ".join(span.split()) for span in spans), *"".join(parts[1::2]).splitlines()]


def run_examples(text, folder, env=()):
    path = f"{KVCTL.parent}:{os.environ['PATH']}"
    variables = os.environ | dict(env) | {"PATH": path, "no_proxy": "*"}
    scripts = [each.replace("curl ", "curl -sS --fail-with-body ") for each in blocks(text, "sh")]
    commands = [["sh", "-ec", script] for script in scripts]
    commands += [[sys.executable, "-c", script] for script in blocks(text, "python")]
    return "".join(
        subprocess.check_output(command, cwd=folder, env=variables, text=True)
        for command in commands
    )


def test_the_python_example_runs(ledger, tmp_path):
    assert "ipc='trainer'" in run_examples(read("python-api.md"), tmp_path)


def test_the_operations_example_runs(ledger, tmp_path):
    with kvcached.Tenant("chat", "cpu"):
        output = run_examples(read("operations.md"), tmp_path)
        [chat] = kvcached.tenants()
    assert "2.0 GiB" in output and "hold:kvctl" in output
    assert (chat.floor_bytes, chat.limit_bytes) == (64 << 20, None)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("serving.md", ["Once upon a time", "is valid", "small: sleeping", "Reloaded"]),
        ("kserve.md", ['"text_output":" Once"', "Once upon a time Once upon a time"]),
    ],
)
def test_the_serving_examples_run_against_their_pages_file(name, expected, tmp_path):
    [file] = map(yaml.safe_load, blocks(text := read(name), "yaml"))
    free_ports = dict.fromkeys(file.keys() & {"listen", "grpc"}, 0)
    with serving(tmp_path, **file | free_ports) as server:
        addresses = {"8000": server.address, "8001": server.grpc}
        text = re.sub(r"(?:localhost|127\.0\.0\.1):(\d+)", lambda m: addresses[m[1]], text)
        output = run_examples(text, tmp_path, server.env)
    assert [words for words in expected if words not in output] == []


def test_every_variable_key_route_and_command_is_documented():
    def missing(names, page, form):
        return [name for name in names if not re.search(form.format(re.escape(name)), read(page))]

    keys = [*config.Config.model_fields, *config.ModelSpec.model_fields]
    routes = [f"/{route.rpartition('/')[2]}" for route in gateway.ROUTES]
    assert not missing(settings._VARIABLES, "configuration.md", r"\| `{}` \|")
    assert not missing(keys, "serving.md", r"\| .*`{}`")
    assert not missing(routes, "serving.md", "{}`")
    assert not missing(COMMANDS, "operations.md", "`(kvctl )?{}[` ]")


@every_page
def test_commands_options_targets_and_paths_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for line in (each.partition(" #")[0].strip() for each in code(page)):
        if found := re.match(r"kvctl ([a-z-]+[a-z])\b(.*?)( -- .*)?$", line):
            if not found[1].startswith("-"):
                options = {name for each in COMMANDS[found[1]].params for name in each.opts}
                assert set(re.findall(r"--[\w-]+", found[2])) <= options, line
        elif line.startswith("make "):
            assert {word for word in shlex.split(line)[1:] if "=" not in word} <= set(targets), line
        for path in re.findall(r"(?<![\w/])(?:benchmarks|examples|kvcached|tests)/[\w./-]*", line):
            assert (ROOT / path).exists() or path.startswith("tests/v1/"), line  # That is vLLM's.


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"
