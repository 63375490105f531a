"""Makes NVML report the fake driver's devices, which is how vLLM comes to choose CUDA."""

import importlib
import importlib.util
from types import SimpleNamespace

from .gpu import CAPABILITY, NAME


def install(driver):
    def memory_info(device, version=None):
        used = min(driver.used(device), driver.capacity)
        return SimpleNamespace(total=driver.capacity, used=used, free=driver.capacity - used)

    uuids = [driver.uuid(device) for device in range(driver.devices)]
    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: driver.devices,
        "nvmlDeviceGetHandleByIndex": lambda device: device,
        "nvmlDeviceGetHandleByUUID": uuids.index,
        "nvmlDeviceGetIndex": lambda device: device,
        "nvmlDeviceGetUUID": lambda device: uuids[device],
        "nvmlDeviceGetName": lambda device: NAME,
        "nvmlDeviceGetCudaComputeCapability": lambda device: CAPABILITY,
        "nvmlDeviceGetMemoryInfo": memory_info,
        "nvmlSystemGetConfComputeState": lambda: SimpleNamespace(ccFeature=0),
    }
    for module in ("vllm.third_party.pynvml", "pynvml"):
        if importlib.util.find_spec(module):
            vars(importlib.import_module(module)).update(functions)
