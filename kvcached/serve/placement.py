"""Which GPUs an engine gets. NVML is asked, since CUDA would create a context."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from kvcached.errors import LedgerError, SettingError, Unsupported
from kvcached.memory import gauge
from kvcached.serve import arguments
from kvcached.serve.config import ModelSpec
from kvcached.sharing import control
from kvcached.switches import switch


def visible_gpus() -> list[str]:
    """The UUIDs of the GPUs that engines may use. With none, they run on the CPU."""
    try:
        if switch("KVCACHED_CPU"):
            return []
        uuids = gauge.gpu_keys()
    except (ValueError, Unsupported) as error:
        raise SettingError(str(error)) from None
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return uuids
    visible = []
    for word in map(str.strip, chosen.split(",")):
        matches = [uuid for index, uuid in enumerate(uuids) if word == str(index)]
        matches += [uuid for uuid in uuids if word.startswith("GPU-") and uuid.startswith(word)]
        if not matches and not word.startswith("MIG-"):
            break  # As CUDA does.
        visible.append(matches[0] if matches else word)
    return visible


def choose(room: Mapping[str, int], starting: Mapping[str, int], count: int) -> list[str]:
    """The roomiest GPUs. A start under way has yet to take its memory, so it counts as a share."""
    best = sorted(room, key=lambda gpu: -room[gpu] / (1 + starting.get(gpu, 0)))[:count]
    return [gpu for gpu in room if gpu in best]


class Placer:
    def __init__(self, gpus: Sequence[str]) -> None:
        self.gpus = gpus
        self._starting: Counter[str] = Counter()

    @contextmanager
    def placing(self, spec: ModelSpec) -> Iterator[list[str]]:
        """The GPUs for one engine, which starts within the block."""
        gpus = [self.gpus[index] for index in spec.devices if self.gpus] or list(self.gpus)
        count = arguments.gpu_count(spec.args)
        if "CUDA_VISIBLE_DEVICES" in spec.env:
            gpus = []
        elif len(gpus) > count and (spec.replicas > 1 or not spec.devices):
            gpus = choose(_room(gpus), self._starting, count)
        self._starting.update(gpus)
        try:
            yield gpus
        finally:
            self._starting.subtract(gpus)


def _room(gpus: Sequence[str]) -> dict[str, int]:
    """Free memory, and the prefix caches that would give way."""
    room = dict.fromkeys(gpus, 1)
    for gpu in gpus:
        # A container may not be allowed to ask about a MIG instance.
        with suppress(Unsupported):
            room[gpu] += gauge.read(gpu).free_bytes
    with suppress(LedgerError):
        for tenant in control.tenants():
            if tenant.device in room:
                room[tenant.device] += tenant.cached_bytes
    return room
