import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.simulated import SimulatedEngine
from tests.support.simulated.load import traffic

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def example(name, *args):
    path = Path(__file__).parents[2] / "examples" / name
    return subprocess.check_output([sys.executable, path, *args], text=True)


@pytest.mark.parametrize("device", DEVICES)
def test_paged_attention_equals_plain_attention_in_little_memory(ledger, device):
    output = example("paged_attention.py", device)
    sizes, errors = zip(*re.findall(r"(\d+) KiB backed, error (\S+)", output), strict=True)
    assert 0 < int(sizes[0]) <= int(sizes[1]) < 16 << 10
    assert max(map(float, errors)) < 1e-5
    assert "after trim: 0 bytes" in output


@pytest.mark.engine
@pytest.mark.parametrize("device", DEVICES)
def test_a_fine_tune_learns_beside_a_serving_engine(ledger, device):
    env = {"ENABLE_KVCACHED": "1", "KVCACHED_DIR": str(ledger), "KVCACHED_IPC_NAME": "chat"}
    with SimulatedEngine(env | {"KVCACHED_LIMIT": "16M"}) as engine, traffic(engine, 1, 100):
        output = example("torch_finetune.py", device)
    losses = [float(loss) for loss in re.findall(r"loss (\S+), beside \['chat'\]", output)]
    assert len(losses) == 3 and losses[-1] < losses[0]


@pytest.mark.gpu
def test_the_cupy_job_computes_in_the_ledgers_memory_and_gives_it_back(ledger):
    pytest.importorskip("cupy")
    found = re.search(r"about (\S+), in (\d+) MiB\nafter trim: (\d+)", example("cupy_job.py"))
    assert float(found[1]) == pytest.approx(3.1416, abs=0.002)
    assert int(found[2]) > 700 > 100 > int(found[3])
