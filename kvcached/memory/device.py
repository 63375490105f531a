"""A device whose memory is shared: one GPU, or the host."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from kvcached.errors import SettingError, Unsupported
from kvcached.memory import _native, host


@dataclass(frozen=True)
class Device:
    key: str
    """The same in every process: the GPU's UUID, or `host`."""
    backend: _native.Backend
    total_bytes: int
    free_bytes: Callable[[], int]
    """On a GPU, the first call creates a context."""
    ordinal: int | None = None
    """What this process calls the GPU."""


def host_device() -> Device:
    return Device("host", _native.host_backend(), host.total_bytes(), host.free_bytes)


def cuda_device(ordinal: int) -> Device:
    """The GPU that this process knows as `cuda:ordinal`. Creates no context."""
    try:
        backend = _native.cuda_backend(ordinal)
        digits = backend.uuid
        parts = digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]
        return Device(
            "-".join(("GPU", *parts)), backend, backend.total_bytes(), backend.free_bytes, ordinal
        )
    except _native.DeviceError as error:
        raise Unsupported(f"kvcached cannot use cuda:{ordinal}: {error}.") from None


def named_device(name: object) -> Device:
    """`cpu`, `cuda` or `cuda:N`, as text or as a `torch.device`."""
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", str(name).strip().lower())):
        raise SettingError(f"device={name!r} is not valid: use cpu, cuda or cuda:N.")
    return host_device() if match[0] == "cpu" else cuda_device(int(match[1] or 0))
