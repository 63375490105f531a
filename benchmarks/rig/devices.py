"""A GPU to start engines on, simulated or real. Both kinds of engine take the same calls."""

import os
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import kvcached
from benchmarks.rig import player
from benchmarks.rig.models import is_rehearsal, stand_in
from benchmarks.rig.real_engine import RealEngine, write_model
from kvcached.sizes import GiB
from tests.support.fake_driver import FakeDriver
from tests.support.simulated import SimulatedEngine
from tests.support.waiting import wait_until

SERVER_DEFAULTS = {"max_model_len": 16384, "max_num_batched_tokens": 8192, "max_num_seqs": 512}


class Device(ExitStack):
    """Use it in a `with` block, within which this process uses its ledger too."""

    def __enter__(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        self._env = {"KVCACHED_DIR": str(self.folder / "ledger")}
        self.enter_context(mock.patch.dict(os.environ, self._env))
        self._names = {}
        return self

    def start(self, name, model, options=(), prepare=None, step_time=None, **variables):
        """Begin to start an engine: stock vLLM if `name` is None. Keywords are KVCACHED_*."""
        env = {f"KVCACHED_{key.upper()}": str(value) for key, value in variables.items()}
        env |= self._env | {"ENABLE_KVCACHED": str(name is not None)}
        env["KVCACHED_IPC_NAME"] = name or ""
        engine = self._start(env, model, SERVER_DEFAULTS | dict(options), prepare, step_time)
        self.callback(engine.close)
        self._names[engine] = name
        return engine

    def engine(self, *args, **kwargs):
        return self.start(*args, **kwargs).ready()

    def make_cold(self, engine):
        """Leave it as it was after its start: no prefix cache, and no memory it can give up."""
        wait_until(lambda: engine.call(player.forget_prefixes))
        if name := self._names[engine]:
            with mock.patch.dict(os.environ, self._env):
                kvcached.trim(name)


class SimulatedH100(Device):
    """The fake driver with a GPU's latencies. Its engines share compute, one step at a time."""

    def __init__(self, latencies="H100", capacity=80 * GiB):
        super().__init__()
        self._latencies, self._capacity = latencies, capacity

    def __enter__(self):
        super().__enter__()
        self.driver = FakeDriver(self.folder, self._capacity, accounting_only=True)
        self.driver.set_latency(self._latencies)
        self.callback(self._check)
        return self

    def _start(self, env, model, options, prepare, step_time):
        return SimulatedEngine(
            env | self.driver.env,
            shape=model.shape,
            step_time=step_time or model.step_time,
            checked=False,
            timeline=str(self.folder / "timeline"),
            options=options,
            prepare=prepare,
        )

    def _check(self):
        assert self.driver.violations == 0


class RealGpu(Device):
    """Real vLLM with dummy weights. KVCACHED_CPU=1 rehearses it with a tiny model."""

    def __init__(self, compiled=True):
        super().__init__()
        self._compiled = compiled

    def _vllm_options(self, model):
        options = {"model": str(write_model(stand_in(model))), "load_format": "dummy"}
        options["skip_tokenizer_init"] = True
        if is_rehearsal():
            return options | {"enforce_eager": True, "dtype": "bfloat16"}
        if not self._compiled:
            options["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL"}
        return options

    def _start(self, env, model, options, prepare, step_time):
        if "kv_cache_memory_bytes" in options and env["ENABLE_KVCACHED"] == "False":
            # With a size given, this only says how much of the device must be free at the start.
            options["gpu_memory_utilization"] = 0.1
        return RealEngine(env, options=self._vllm_options(model) | options, prepare=prepare)


@contextmanager
def device(options):
    with RealGpu(options.compile) if options.gpu else SimulatedH100() as gpu:
        yield gpu
