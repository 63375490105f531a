"""Runs vLLM's real CUDA platform, GPU worker and model runner with no GPU, over the fake driver.

Tensors live on the CPU and no kernel computes anything, so every sampled token is 0. What is real
is the order of events and the use of device memory. The patches cannot be undone: call `install`
in a subprocess that has `FakeDriver.env`, before vLLM is imported.
"""

import json
import os
import sys
from pathlib import Path

from ..fake_driver import FakeDriver
from .gpu import MockedGpu

__all__ = ["MockedGpu", "install", "tiny_llama"]

REQUIRED_ENV = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
DEFAULT_ENV = {
    # Captures full and piecewise graphs without torch.compile, which would take minutes.
    "VLLM_USE_BREAKABLE_CUDAGRAPH": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
# Slow to import, and of no use without a toolkit. vLLM does without them.
HIDDEN_PACKAGES = ("flashinfer", "b12x", "cutlass")


def install(driver=None, **settings):
    """Mock the GPU for the rest of this process. `settings` are fields of the `MockedGpu`."""
    if "vllm" in sys.modules:
        raise RuntimeError("Call install() once, before vLLM is imported")
    os.environ.update(DEFAULT_ENV | dict(os.environ) | REQUIRED_ENV)
    sys.modules.update(dict.fromkeys(HIDDEN_PACKAGES))
    gpu = MockedGpu(driver or FakeDriver.attach(), **settings)

    # Each step changes what the imports of the next one find.
    from . import dlpack, nvml, torch_cuda, triton_kernels

    torch_cuda.install(gpu)
    dlpack.install()
    triton_kernels.install()
    nvml.install(gpu.driver)

    from . import cuda_platform

    cuda_platform.install()

    from . import custom_ops, worker

    custom_ops.install(gpu)
    worker.install(gpu)
    return gpu


def tiny_llama(folder, **config):
    """Write a model's config into `folder`, and return the arguments for `vllm.LLM` to start it."""
    defaults = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": 512,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 2**17,
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(defaults | config))
    return {
        "model": str(folder),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_model_len": 512,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 256,
    }
