import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

# test_real_models.py takes the demo's turns on a server that is running anyway.
pytestmark = [pytest.mark.engine, pytest.mark.extended]


def test_the_demo_moves_the_budget_between_two_models_and_leaves_nothing_running(tmp_path):
    demo = Path(__file__).parents[2] / "examples/demo.py"
    env = os.environ | {"VLLM_CACHE_ROOT": str(tmp_path)}
    result = subprocess.run([sys.executable, demo], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Paris" in result.stdout
    shares = dict(re.findall(r"(chat|story|both at once) .* (\d+)%", result.stdout))
    assert min(int(shares["chat"]), int(shares["story"])) >= 85
    assert int(shares["both at once"]) <= 100
    processes = psutil.process_iter(["environ"])
    assert not [p for p in processes if str(tmp_path) in (p.info["environ"] or {}).values()]
