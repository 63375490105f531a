"""How full a device is, read without a CUDA context."""

import functools
from contextlib import suppress
from typing import NamedTuple

from kvcached.errors import Unsupported
from kvcached.memory import host


class Reading(NamedTuple):
    name: str
    total_bytes: int
    free_bytes: int


def read(key: str) -> Reading:
    """`key` is a device's key in the ledger."""
    if key == "host":
        return Reading("host memory", host.total_bytes(), host.free_bytes())
    import pynvml

    try:
        _start_nvml()
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(key)
        except pynvml.NVMLError_NotFound:
            # CUDA gives a MIG instance's UUID with nothing to say that it is one.
            handle = pynvml.nvmlDeviceGetHandleByUUID(key.replace("GPU-", "MIG-"))
        # The second version leaves out what the driver keeps for itself, as CUDA's total does.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        name = pynvml.nvmlDeviceGetName(handle)
    except pynvml.NVMLError as error:
        raise Unsupported(f"NVML cannot read the memory of {key}: {error}.") from None
    return Reading(name, memory.total - memory.reserved, memory.free)


def gpu_keys() -> list[str]:
    """Every GPU that NVML knows, whatever CUDA_VISIBLE_DEVICES says."""
    import pynvml

    try:
        _start_nvml()
        keys = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError_NoPermission):  # Counted, but another job's.
                keys.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
        return keys
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []
    except pynvml.NVMLError as error:
        raise Unsupported(
            f"NVML cannot list the GPUs: {error}. Repair the driver, or set KVCACHED_CPU=1."
        ) from None


@functools.cache
def _start_nvml() -> None:
    import pynvml

    pynvml.nvmlInit()
