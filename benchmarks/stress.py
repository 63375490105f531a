"""The long run of the test in tests/sharing/test_invariants.py."""

import sys
import tempfile

from tests.support import stress

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        outcome = stress.run(folder, processes=8, operations=100_000, kills=1000)
    print(f"Simulated, with a budget of {stress.BUDGET} bytes: {outcome}")
    overdrawn = outcome.peak_bytes > stress.BUDGET
    sys.exit(bool(overdrawn or outcome.leaked_bytes or outcome.leaked_files or outcome.failures))
