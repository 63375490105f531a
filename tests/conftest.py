import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.fake_driver import FakeDriver
from tests.support.private import PRIVATE

os.environ.update(PRIVATE)
for name in list(os.environ):
    if "KVCACHED" in name:
        del os.environ[name]
# Child processes import tests.support too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # In a child, since this process may come to load the fake driver.
    probe = [sys.executable, "-c", "from kvcached.memory.device import *; cuda_device(0)"]
    gpu_tests = [item for item in items if item.get_closest_marker("gpu")]
    if gpu_tests and subprocess.run(probe, capture_output=True).returncode:
        for item in gpu_tests:
            item.add_marker(pytest.mark.skip(reason="no NVIDIA GPU"))


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    """A ledger folder of the test's own, which this process uses too."""
    folder = tmp_path / "ledger"
    monkeypatch.setenv("KVCACHED_DIR", str(folder))
    return folder


@pytest.fixture
def driver(tmp_path):
    """A fake GPU of 1 GiB. The test fails if anything misuses it."""
    fake = FakeDriver(tmp_path)
    yield fake
    assert fake.violations == 0
