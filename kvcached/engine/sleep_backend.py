"""`--sleep-mode-backend kvcached`: weights are copied to the host once, not at every sleep.

vLLM keeps its host copy of each allocation after waking, but fills it again at the next sleep.
Weights can change in many ways (an update, a reload, a LoRA adapter, expert rebalancing, a user's
RPC), so no list of hooks would be complete. Instead each allocation is hashed on the GPU, which is
many times faster than the bus, and copied only if its hash has changed.
"""

import weakref
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch
from vllm.device_allocator.sleep_mode_backend import CuMemBackend

from kvcached.engine import seams

_ROW_WORDS = 1 << 14
_BATCH_WORDS = 1 << 24
"""Hashed in one go, through temporaries of 16 bytes for each."""


def fingerprint(words: torch.Tensor) -> int:
    """A random linear hash of 32-bit words. It misses a change about once in four billion times."""
    generator = torch.Generator(words.device).manual_seed(0)

    def keys(count: int) -> torch.Tensor:
        empty = torch.empty(count, dtype=torch.int64, device=words.device)
        return empty.random_(-(1 << 63), None, generator=generator)

    row_keys, total = keys(_ROW_WORDS), keys(1)
    for batch in words.split(_BATCH_WORDS):
        if spare := -len(batch) % _ROW_WORDS:
            batch = torch.nn.functional.pad(batch, (0, spare))
        rows = (batch.view(-1, _ROW_WORDS) * row_keys).sum(1).view(torch.int32)
        # Keys for the rows too, or two rows could swap places unnoticed.
        total += (rows * keys(len(rows))).sum()
    return int(total)


class CopyOnceBackend(CuMemBackend):
    def __init__(self) -> None:
        seams.check(seams.SLEEP_BACKEND)
        self._saved: dict[int, tuple[int, weakref.ref[torch.Tensor]]] = {}
        """By address: the hash of what was copied, and the host copy that it went to."""

    def suspend(self, discardable: Collection[int] = ()) -> None:
        allocator = self._get_allocator()
        copy, allocations = allocator._copy, allocator.pointer_to_data
        # An allocation that is asleep still has the copy that its entry describes.
        saved = self._saved
        self._saved = {a: saved[a] for a in saved if a in allocations and allocations[a].is_asleep}

        def copy_if_changed(address: int, destination: int, size: int) -> None:
            backup = allocations[address].cpu_backup_tensor
            now = fingerprint(self._words(address, size))
            before, old_backup = saved.get(address, (None, lambda: None))
            if now != before or old_backup() is not backup:
                copy(address, destination, size)
            self._saved[address] = now, weakref.ref(backup)

        with seams.replaced(allocator, "_copy", copy_if_changed):
            super().suspend(discardable)

    def _words(self, address: int, size: int) -> Any:
        view = {"shape": (size // 4,), "typestr": "<i4", "data": (address, False), "version": 3}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=view), device="cuda")
