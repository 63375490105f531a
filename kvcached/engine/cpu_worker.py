"""The adapter for vLLM's CPU worker."""

from itertools import chain
from typing import Any

import torch

from kvcached.engine import seams
from kvcached.engine.worker import ElasticWorker
from kvcached.memory.device import Device, host_device
from kvcached.sizes import MiB


class CpuWorker(ElasticWorker):
    _kvcached_weight_bytes = 0

    def determine_available_memory(self) -> int:
        # With a size given, vLLM only warms up, and does not judge by what is free now.
        with seams.replaced(self.cache_config, "kv_cache_memory_bytes", 1):
            super().determine_available_memory()
        row = self.kvcached_rank.member.row
        share = self.cache_config.gpu_memory_utilization or 1
        room = min(row.ceiling, int(row.device_bytes * share)) - row.fixed
        return self._kvcached_plannable(room)

    def sleep(self, level: int = 1) -> None:
        super().sleep(level)
        if self.kvcached_active:
            self.kvcached_rank.set_state("sleeping")

    def wake_up(self, tags: list[str] | None = None) -> None:
        super().wake_up(tags)
        if self.kvcached_active:
            self.kvcached_rank.set_state(None)

    def _kvcached_device(self) -> Device:
        return host_device()

    def _kvcached_allowance(self, weight_bytes: int) -> int:
        return max(256 * MiB, weight_bytes // 4)

    def _kvcached_resident(self) -> int:
        return self._kvcached_weight_bytes

    def _kvcached_claim_to_start(self, weight_bytes: int) -> None:
        if (model := getattr(getattr(self, "model_runner", None), "model", None)) is not None:
            tensors = {t.data_ptr(): t.nbytes for t in chain(model.parameters(), model.buffers())}
            weight_bytes = self._kvcached_weight_bytes = sum(tensors.values())
        super()._kvcached_claim_to_start(weight_bytes)

    def _kvcached_allocate(self, planned: Any, padded: Any) -> None:
        def allocate(_: object, size: int, device: object) -> torch.Tensor:
            self.kvcached_rank.back(1)
            return torch.from_dlpack(self.kvcached_rank.view(0, size)).view(torch.int8)

        with (
            seams.CPU_BUFFER.wrapped(allocate),
            seams.CPU_BIND.wrapped(self._kvcached_bind),
            # vLLM's own CPU builds bind through the GPU runner's code.
            seams.GPU_BIND.wrapped(self._kvcached_bind),
        ):
            super(ElasticWorker, self).initialize_from_config(padded)
