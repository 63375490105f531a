"""The long run of the test in tests/sharing/test_invariants.py."""

import tempfile

from benchmarks.rig.report import Figure
from tests.support import stress
from tests.support.remote import remote_process


def run(options):
    operations, kills = (max(1, int(count * options.scale)) for count in (100_000, 1000))
    with tempfile.TemporaryDirectory() as folder, remote_process() as call:
        outcome = call(stress.run, folder, processes=8, operations=operations, kills=kills)
    faults = {
        "Bytes over the budget": max(0, outcome.peak_bytes - stress.BUDGET),
        "Bytes leaked": outcome.leaked_bytes,
        "Files leaked": outcome.leaked_files,
        "Failed checks": outcome.failures,
    }
    counts = {"Operations": outcome.operations, "Kills": outcome.kills} | faults
    figure = Figure("Under random kills", "8 tenants", {k: [v] for k, v in counts.items()})
    for name in faults:
        figure.require(name, at_most=0)
    yield figure
