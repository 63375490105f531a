"""Whole processes, from start to exit, with few tenants in the ledger and with many."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.rig.crowd import crowd
from benchmarks.rig.report import Figure

TENANTS = (1, 64)
KVCTL = Path(sys.executable).with_name("kvctl")
COMMANDS = {
    "python alone": ([sys.executable, "-c", "pass"], None),
    "from kvcached import *": ([sys.executable, "-c", "from kvcached import *"], 300),
    "kvctl list": ([KVCTL, "list"], 300),
    "kvctl list --json": ([KVCTL, "list", "--json"], 300),
    "kvctl limit": ([KVCTL, "limit", "idle0", "1G"], None),
    "kvctl trim": ([KVCTL, "trim", "idle0"], None),
    "kvctl hold": ([KVCTL, "hold", "--device", "cpu", "64M", "--", "true"], None),
}
"""With the target in milliseconds."""


def _milliseconds(command):
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return 1000 * (time.perf_counter() - began)


def run(options):
    samples = {name: {} for name in COMMANDS}
    for count in map(int, options.sweep(TENANTS)):
        with (
            tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
            mock.patch.dict(os.environ, KVCACHED_DIR=folder),
            crowd(count, "cpu"),
        ):
            for name, (command, _) in COMMANDS.items():
                times = [_milliseconds(command) for _ in options.seeds(9)]
                samples[name][f"{count} in the ledger"] = times
    for name, (_, target) in COMMANDS.items():
        figure = Figure("A whole process, ms", name, samples[name])
        for column in list(figure.samples):
            figure.require(column, at_most=target)
        yield figure
