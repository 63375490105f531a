"""The inside of a simulated engine's process. Importing this imports vLLM, for the CPU."""

import json
import os
import sys
import tempfile
from pathlib import Path

from ..mocked_gpu import HIDDEN_PACKAGES, dlpack

os.environ.update(
    KVCACHED_CPU="1", VLLM_LOGGING_LEVEL=os.environ.get("VLLM_LOGGING_LEVEL", "WARNING")
)

# These look for a real driver behind the fake one.
sys.modules.update(dict.fromkeys(HIDDEN_PACKAGES))

import torch
from vllm import EngineArgs, ModelRegistry, plugins
from vllm.model_executor.models.llama import LlamaForCausalLM

from kvcached.engine import cpu_worker, worker
from kvcached.memory.device import cuda_device

from ..fake_driver import FakeDriver
from .client import Setup
from .loop import Core, LockStepCore, run
from .model import VOCABULARY
from .worker import SimulatedWorker

# Spares each engine the subprocess in which vLLM would inspect the class.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)


def _use_fake_driver(setup):
    del os.environ["CUDA_VISIBLE_DEVICES"]  # The CPU platform hides every GPU.
    SimulatedWorker.driver = driver = FakeDriver.attach()
    driver.load()
    dlpack.install()
    # Given the exporter itself, torch would look for a CUDA stream.
    torch.from_dlpack = lambda array: torch.utils.dlpack.from_dlpack(array.__dlpack__())
    cpu_worker.host_device = lambda: cuda_device(0)
    if driver.accounting_only:
        # Such a device has no bytes to move. A GPU would copy a GiB in about a millisecond.
        worker.copy_kv_cache_blocks_inplace = lambda *args: None


def _config(setup, folder):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 1 << 20,
        "checkpoint_bytes": setup.shape.weight_bytes or 1,
    }
    Path(folder, "config.json").write_text(json.dumps(config))
    defaults = {"max_model_len": 4096, "max_num_seqs": 128, "max_num_batched_tokens": 2048}
    return EngineArgs(
        folder,
        served_model_name="simulated",
        skip_tokenizer_init=True,
        dtype="float16",
        worker_cls=f"{SimulatedWorker.__module__}.SimulatedWorker",
        **defaults | setup.options,
    ).create_engine_config()


def serve(pipe, setup):
    def make_core(outputs):
        os.environ.update(setup.env)
        SimulatedWorker.setup = setup
        if "FAKE_CUDA_STATE" in setup.env:
            _use_fake_driver(setup)
        if setup.prepare:
            setup.prepare()
        with tempfile.TemporaryDirectory() as folder:
            config = _config(setup, folder)
            lock_step = config.parallel_config.data_parallel_size > 1
            return (LockStepCore if lock_step else Core)(config, outputs)

    run(pipe, make_core)


# Much of vLLM is imported on first use. Do that once, before the engines are forked.
with tempfile.TemporaryDirectory() as _folder:
    _config(Setup({}), _folder)
plugins.plugins_loaded = False
