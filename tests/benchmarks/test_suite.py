"""The suite still runs, on workloads far too short to say anything about speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.__main__ import BENCHMARKS, load, parse

ROOT = Path(__file__).parents[2]


@pytest.fixture
def traces(tmp_path):
    """Options that name made-up traces, in the formats of the real ones."""
    mooncake, azure = tmp_path / "mooncake.jsonl", tmp_path / "azure.csv"
    requests = [
        {
            "timestamp": 1000 * (10 * turn + user),
            "input_length": 1024 + 512 * turn,
            "output_length": 4,
            "hash_ids": [0, *range(10 * user + 1, 10 * user + turn + 2)],
        }
        for turn in range(2)
        for user in range(8)
    ]
    mooncake.write_text("\n".join(map(json.dumps, requests)))
    rows = [f"2023-11-16 18:17:{second:02}.1234567,{200 + second},5" for second in range(60)]
    azure.write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    return ["--mooncake", mooncake, "--azure", azure]


def run(folder, *words, **env):
    command = [sys.executable, "-m", "benchmarks", "--out", folder, "--repeats", 1, *words]
    subprocess.run(list(map(str, command)), cwd=ROOT, env=os.environ | env, check=True)
    return load(folder / "results.json")


@pytest.mark.engine
def test_one_command_compares_every_contender_and_writes_a_table_and_a_plot(tmp_path):
    results = run(tmp_path, "light", "--scale", 0.02, "--points", 256)
    tail = results["light, simulated, at 0.02 scale"][0]
    assert set(tail.samples) == {
        "kvcached",
        "static split",
        "emulated peer, no cache",
        "emulated peer, short steps",
        "unlimited memory",
    }
    assert all(milliseconds > 0 for (milliseconds,) in tail.samples.values())
    assert "| 256 tokens |" in (tmp_path / "results.md").read_text()
    (plot,) = tmp_path.glob("light*.png")
    assert plot.read_bytes().startswith(b"\x89PNG")


POINTS = {"ramp": 12, "turns": 4, "light": 256, "azure": 0.1, "growth": 4, "hit_rate": 2}
POINTS |= {"scheduler_cost": 8, "scaling": 2, "cli": 2, "gateway": 10, "overhead": 50}


@pytest.mark.engine
@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "on_gpu"),
    # The CPU platform cannot sleep, and a rehearsal of keras_decode has a smaller model.
    [(name, False) for name in BENCHMARKS if name not in ("sleep_cycle", "keras_decode")]
    + [("overhead", True), ("keras_decode", True)],
)
def test_each_benchmark_yields_figures(tmp_path, traces, name, on_gpu):
    words = [name, "--scale", 0.04, *traces, *["--gpu"] * on_gpu]
    words += ["--points", POINTS[name]] if name in POINTS else []
    (figures,) = run(tmp_path, *words, KVCACHED_CPU="1").values()
    assert figures and all(figure.samples or figure.checks for figure in figures)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["rump"], "choose from overhead"),
        (["turns"], "turns needs --mooncake"),
        (["sleep_cycle"], "sleep_cycle needs --gpu"),
        (["--azure", "missing.csv"], "missing.csv does not exist"),
        (["--scale", "0"], "not above 0"),
    ],
)
def test_a_bad_command_says_what_is_wrong(capsys, words, complaint):
    with pytest.raises(SystemExit):
        parse(words)
    assert complaint in capsys.readouterr().err
