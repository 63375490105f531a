"""Runs vLLM's official CUDA wheel with no GPU, when `KVCACHED_CPU` is on."""

import os

from kvcached.switches import switch


def register() -> str | None:
    """The `vllm.platform_plugins` entry point: name our platform, or step aside."""
    try:
        if not switch("KVCACHED_CPU"):
            return None
    except ValueError as error:
        # vLLM logs any Exception from a platform plugin and carries on without it.
        raise SystemExit(str(error)) from None
    # vLLM turns to Triton kernels if it sees a GPU, and also if this variable is empty.
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    return "kvcached.cpu_platform.platform.TorchCpuPlatform"
