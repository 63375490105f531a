"""vLLM's engine loop over its real worker, driven as a simulated engine is."""

import json
import multiprocessing
import os
import tempfile
from pathlib import Path

from tests.support.simulated import SimulatedEngine


def write_model(model):
    """A folder that holds only a configuration. vLLM keys its compile cache on the path."""
    folder = Path(tempfile.gettempdir(), f"kvcached-benchmarks-{os.getuid()}", model.name)
    folder.mkdir(parents=True, exist_ok=True)
    if (
        not (file := folder / "config.json").exists()
        or json.loads(file.read_text()) != model.config
    ):
        file.write_text(json.dumps(model.config))
    return folder


def _serve(pipe, setup):
    os.environ.update(setup.env)
    from benchmarks.rig.real_core import make_core
    from tests.support.simulated import loop

    loop.run(pipe, lambda outputs: make_core(setup, outputs))


class RealEngine(SimulatedEngine):
    serve = staticmethod(_serve)

    def __init__(self, env, **setup):
        # In place of the simulated engine's imports, which hide the GPU.
        multiprocessing.set_forkserver_preload(["vllm.v1.engine.core", "vllm.engine.arg_utils"])
        super().__init__(env, **setup)
