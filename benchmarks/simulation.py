"""Simulated H100s for the benchmarks: the fake driver's latencies, and a model of step times."""

import os
import tempfile
from contextlib import ExitStack, contextmanager

import tests.conftest  # noqa: F401  Keeps vLLM off the network.
from kvcached.sizes import GiB
from tests.support.fake_driver import FakeDriver
from tests.support.simulated import Shape, SimulatedEngine, StepTime

LLAMA_8B = Shape((None,) * 32, kv_heads=8, head_size=128, weight_bytes=15 * GiB)
TOKENS_PER_GIB = GiB // LLAMA_8B.token_bytes
INSTANT = StepTime(0.0)


class Gpu:
    def __init__(self, folder, stack, capacity):
        self.driver = FakeDriver(folder, capacity, accounting_only=True)
        self.driver.set_latency("H100")
        self._folder, self._stack = folder, stack

    def engine(self, name, shape=LLAMA_8B, step_time=INSTANT, options=(), **variables):
        """Keywords are KVCACHED_* variables. With `name` None it is stock vLLM."""
        env = {f"KVCACHED_{key.upper()}": str(value) for key, value in variables.items()}
        env |= {"ENABLE_KVCACHED": str(name is not None), "KVCACHED_IPC_NAME": name or ""}
        env |= self.driver.env | {"KVCACHED_DIR": os.environ["KVCACHED_DIR"]}
        options = {"max_model_len": 16384, "max_num_batched_tokens": 16384, **dict(options)}
        engine = SimulatedEngine(
            env, shape=shape, step_time=step_time, checked=False, options=options
        )
        return self._stack.enter_context(engine)


@contextmanager
def h100(capacity=80 * GiB):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, ExitStack() as stack:
        os.environ["KVCACHED_DIR"] = f"{folder}/ledger"
        gpu = Gpu(folder, stack, capacity)
        yield gpu
        assert gpu.driver.violations == 0
