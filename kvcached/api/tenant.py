"""A share of a device's memory, for code that is not vLLM."""

import operator
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

from kvcached.api.account import Account
from kvcached.api.block_pool import BlockPool
from kvcached.api.buffer import Buffer
from kvcached.api.region import as_bytes, check_timeout
from kvcached.memory.device import named_device
from kvcached.settings import Settings, parse_setting


class Tenant:
    """One entry in `kvctl list`. All methods, here and on what they return, are thread-safe.

    Arguments that are left out come from the `KVCACHED_*` variables. A `timeout` of None is
    `KVCACHED_WAIT_TIMEOUT`.

    >>> import kvcached
    >>> with kvcached.Tenant("trainer", device="cpu", limit="8GiB") as tenant:
    ...     tenant.name in [each.ipc for each in kvcached.tenants()]
    True
    """

    def __init__(
        self,
        name: str | None = None,
        device: object = "cuda:0",
        *,
        limit: int | str | None = None,
        floor: int | str | None = None,
        weight: float | None = None,
    ) -> None:
        given = {"name": name, "limit": limit, "floor": floor, "weight": weight}
        parsed = {key: parse_setting(key, each) for key, each in given.items() if each is not None}
        settings = replace(Settings.from_environment(), **parsed)
        self._account = Account(named_device(device), settings, "python")
        weakref.finalize(self, self._account.abandon)

    @property
    def name(self) -> str:
        return self._account.member.row.name

    @property
    def used_bytes(self) -> int:
        """Memory behind this tenant's buffers and pools."""
        return self._account.device.backend.backed_bytes

    def buffer(self, size: int | str) -> Buffer:
        """Addresses only: they cost no memory until they are committed.

        >>> with Tenant(device="cpu") as tenant:
        ...     tenant.buffer("64GiB").size, tenant.used_bytes
        (68719476736, 0)
        """
        return Buffer(self, as_bytes(self._account, size, "size"))

    def block_pool(self, num_blocks: int, block_bytes: int | str, segments: int = 1) -> BlockPool:
        """Addresses for `num_blocks` blocks, each `block_bytes` long in every segment.

        >>> with Tenant(device="cpu") as tenant:
        ...     pool = tenant.block_pool(num_blocks=30_000, block_bytes="64KiB", segments=32)
        ...     len(pool.alloc(2)), tenant.used_bytes
        (2, 4194304)
        """
        size = as_bytes(self._account, block_bytes, "block_bytes")
        return BlockPool(self, operator.index(num_blocks), size, operator.index(segments))

    @contextmanager
    def hold(self, size: int | str, timeout: float | None = None) -> Iterator[None]:
        """Keep `size` bytes of the device free for memory that others allocate.

        >>> with Tenant(device="cpu") as tenant, tenant.hold("64MiB"):
        ...     scratch = bytearray(60 << 20)
        """
        with self._account.hold(as_bytes(self._account, size, "size"), check_timeout(timeout)):
            yield

    def on_reclaim(self, callback: Callable[[int], object] | None) -> None:
        """Have `callback(size)` called, on another thread, when `size` bytes are wanted back.

        It may release any amount. Without a callback, memory in use is never asked for.

        >>> import kvcached
        >>> with Tenant("cache", device="cpu") as tenant:
        ...     buffer = tenant.buffer("8MiB")
        ...     buffer.commit(0, "8MiB")
        ...     tenant.on_reclaim(lambda size: buffer.release(buffer.size - size, size))
        ...     kvcached.set_limit("cache", "2MiB")[0].used_bytes
        2097152
        """
        self._account.check_open()
        self._account.callback = callback
        self._account.refresh()

    def close(self) -> None:
        """Close all buffers and pools, and leave the ledger."""
        self._account.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
