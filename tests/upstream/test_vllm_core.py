"""vLLM's own scheduler and prefix-cache tests, `tests/v1/core` of its sdist, run on kvcached."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.remote import remote_process
from tests.upstream import stand_ins
from tests.upstream.cannot_apply import REASONS

pytestmark = [pytest.mark.engine, pytest.mark.extended, pytest.mark.timeout(3600)]

PLUGINS = Path(__file__).with_name("plugins")
RANDOM = "test_priority_scheduler_random"


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    # pip goes on to ask the sdist for its metadata, and fails without vLLM's build tools.
    # By then it has unpacked it, and --no-clean leaves it there.
    options = ["--no-deps", "--no-binary=vllm", "--no-build-isolation", "--no-clean"]
    pip = subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, f"vllm=={version('vllm')}"],
        env=os.environ | {"TMPDIR": str(folder)},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    found = list(folder.glob("pip-download-*/*/tests/v1/core"))
    assert found, pip.stderr
    root = found[0].parents[2]
    # The tests are to import the installed vLLM.
    shutil.rmtree(root / "vllm")
    shutil.rmtree(root / "vllm.egg-info", ignore_errors=True)
    with remote_process() as call:
        call(stand_ins.write, root)
    return root


@pytest.fixture
def run(sdist, ledger, tmp_path):
    """Runs a selection, which must fail exactly where it cannot apply.

    Returns how many tests passed, and how many of those built each class of scheduler and pool.
    """

    def run(*arguments, **env):
        report = tmp_path / "report.xml"
        command = [sys.executable, "-m", "pytest", "tests/v1/core", "--noconftest", "-p", "no_gpu"]
        command += ["-q", "--tb=short", "-o", "junit_family=legacy", f"--junit-xml={report}"]
        env |= {"KVCACHED_CPU": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(PLUGINS)}
        status = subprocess.run([*command, *arguments], env=os.environ | env, cwd=sdist).returncode
        assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        cases, passed, built = {}, 0, Counter()
        for case in ElementTree.parse(report).iter("testcase"):
            failed = any(child.tag in ("failure", "error", "skipped") for child in case)
            name = f"{Path(case.get('file')).stem}::{case.get('name')}"
            cases[name] = failed
            if not failed:
                passed += 1
                built.update(each.get("value") for each in case.iter("property"))
        listed = {name for name in cases if {name, name.partition("[")[0]} & REASONS.keys()}
        assert {name for name, failed in cases.items() if failed} == listed
        print(f"{passed} passed, {len(listed)} cannot apply; built: {dict(built)}")
        return passed, built

    return run


def test_end_to_end_tests_pass_on_elastic_engines(run):
    """Nothing is swapped here. The engines run in the tests' process, which can then see them."""
    passed, built = run("-k", "_e2e.py", ENABLE_KVCACHED="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    assert (passed, built) == (3, {"ElasticScheduler": 2, "ElasticPool": 2})


def test_unit_tests_pass_with_our_scheduler_and_pool(run):
    passed, built = run("-p", "swap", "-k", f"not _e2e.py and not {RANDOM}")
    # The third is HiSparse's second pool, in host memory.
    assert built.keys() == {"ElasticScheduler", "ElasticPool", "SharedEventQueueBlockPool"}
    assert built["ElasticPool"] > passed * 2 / 3
    assert built["ElasticScheduler"] > passed / 3


def test_random_priority_scheduling_passes_with_our_scheduler_and_pool(run):
    passed, built = run("-p", "swap", "-k", RANDOM)
    assert built == {"ElasticScheduler": passed, "ElasticPool": passed}
