"""Hooks for CuPy and torch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kvcached import extras
from kvcached.api.heap import Heap
from kvcached.api.region import as_bytes
from kvcached.api.tenant import Tenant
from kvcached.errors import Misuse


def cupy_allocator(tenant: Tenant) -> Callable[[int], Any]:
    """An allocator for `cupy.cuda.set_allocator` that draws on `tenant`.

    Freed memory is kept for reuse until a neighbour asks for it.

    >>> import cupy, kvcached  # doctest: +SKIP
    >>> tenant = kvcached.Tenant("job", device="cuda:0")  # doctest: +SKIP
    >>> cupy.cuda.set_allocator(kvcached.cupy_allocator(tenant))  # doctest: +SKIP
    """
    extras.require("cupy")
    import cupy

    if (ordinal := tenant._account.device.ordinal) is None:
        raise Misuse("CuPy needs a tenant on a GPU.")

    def malloc(size: int, device_id: int) -> int:
        if device_id != ordinal:
            raise Misuse(f"This allocator serves cuda:{ordinal}, not cuda:{device_id}.")
        return heap.malloc(size)

    def on_device(method: Callable[[], Any]) -> Any:
        if threading.current_thread().name.startswith("kvcached"):
            # Or leaving the block would switch this thread back to GPU 0, and wake that one.
            cupy.cuda.Device(ordinal).use()
        with cupy.cuda.Device(ordinal):
            return method()

    raw = cupy.cuda.PythonFunctionAllocator(malloc, lambda address, _: heap.free(address))
    pool = cupy.cuda.MemoryPool(raw.malloc)
    heap: Heap = Heap(
        tenant, lambda: on_device(pool.free_bytes), lambda: on_device(pool.free_all_blocks)
    )
    return pool.malloc


@contextmanager
def torch_memory(tenant: Tenant, size: int | str, timeout: float | None = None) -> Iterator[None]:
    """Make room for `size` more bytes of torch's own tensors, and on a GPU keep torch within them.

    On the way out torch's cache is emptied, so neighbours can use the room between two blocks.

    >>> import kvcached, torch
    >>> with kvcached.Tenant(device="cpu") as tenant, kvcached.torch_memory(tenant, "64MiB"):
    ...     torch.ones(1000, 1000).sum()
    tensor(1000000.)
    """
    import torch

    device = tenant._account.device
    with tenant.hold(size, timeout):
        if device.ordinal is None:
            yield
            return
        cap = torch.cuda.memory_reserved(device.ordinal) + as_bytes(tenant._account, size, "size")
        before = torch.cuda.get_per_process_memory_fraction(device.ordinal)
        torch.cuda.set_per_process_memory_fraction(
            min(cap / device.total_bytes, 1.0), device.ordinal
        )
        try:
            yield
        finally:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(before, device.ordinal)
