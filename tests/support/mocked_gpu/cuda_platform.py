"""Keeps vLLM's CUDA platform, but has it place tensors on the CPU."""

import torch
from vllm.platforms import current_platform


def install():
    assert current_platform.is_cuda(), f"vLLM chose {type(current_platform).__name__}"
    platform = type(current_platform)
    platform.device_type = "cpu"
    platform.dispatch_key = "CPU"
    platform.dist_backend = "gloo"
    platform.is_pin_memory_available = staticmethod(lambda: False)
    platform.set_device = staticmethod(torch.cuda.set_device)
    platform.current_device = staticmethod(lambda: torch.device("cpu"))
    # The platform forwards what it lacks to the torch module that `device_type` names.
    platform.__getattr__ = lambda self, name: _from_torch_cuda(name)


def _from_torch_cuda(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(torch.cuda, name, None)
