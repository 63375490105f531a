import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import mocked_gpu
from tests.support.fake_driver import FakeDriver

MIB = 2**20
CONTEXT, WEIGHTS, ACTIVATIONS = 10 * MIB, 100 * MIB, 64 * MIB


@pytest.mark.engine
def test_stock_vllm_serves_sleeps_and_stops_on_the_fake_driver(tmp_path):
    driver = FakeDriver(tmp_path, capacity=1536 * MIB, context_bytes=CONTEXT)
    subprocess.run(
        [sys.executable, "-m", "tests.support.test_mocked_gpu", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | driver.env | {"ENABLE_KVCACHED": "0", "KVCACHED_CPU": "0"},
        check=True,
    )
    assert driver.calls()["cuMemMap"] == driver.calls()["cuMemUnmap"] > 0
    assert driver.violations == 0


def serve_sleep_and_stop(folder):
    gpu = mocked_gpu.install(
        weight_bytes=WEIGHTS, activation_bytes=ACTIVATIONS, steps_queue_work=True
    )
    from vllm import LLM

    driver, used_in_profile = gpu.driver, []
    assert driver.contexts() == set()
    gpu.on_profile = lambda: used_in_profile.append(driver.used())
    llm = LLM(**mocked_gpu.tiny_llama(folder), block_size=16, enable_sleep_mode=True)
    assert used_in_profile == [CONTEXT + WEIGHTS + ACTIVATIONS]
    assert driver.mappings() > 0
    assert driver.used() > CONTEXT + WEIGHTS + 256 * MIB
    assert gpu.memory_fractions[-1] < 1

    check_block_tables(gpu, llm)
    for level in (1, 2):
        llm.sleep(level)
        assert driver.used() == CONTEXT
        llm.wake_up()
        check_block_tables(gpu, llm)

    llm.llm_engine.engine_core.shutdown()
    assert (driver.used(), driver.handles(), driver.reservations()) == (CONTEXT, 0, 0)


def check_block_tables(gpu, llm):
    from vllm import SamplingParams

    def observe(call):
        assert call.unbacked_blocks() == []
        seen.append((int(call.seq_lens[0]), int(call.block_table[0].count_nonzero())))

    seen, replays = [], gpu.graphs["replayed"]
    gpu.on_attention = observe
    for length in (300, 20):
        prompt = {"prompt_token_ids": [length] * length}
        (result,) = llm.generate(prompt, SamplingParams(max_tokens=3, detokenize=False))
        assert len(result.outputs[0].token_ids) == 3
    assert gpu.graphs["replayed"] > replays
    # The short request needs two blocks. The rest of its row is the long one's stale tail.
    assert seen[2::2] == [(length, 19) for length in (300, 301, 302, 20, 21, 22)], seen


if __name__ == "__main__":
    serve_sleep_and_stop(sys.argv[1])
