"""What buffers, pools and heaps have in common."""

from typing import TYPE_CHECKING, Self

from kvcached.api.region import Region

if TYPE_CHECKING:
    from kvcached.api.tenant import Tenant


class MemoryOwner:
    def __init__(self, tenant: "Tenant", size: int, kind: str) -> None:
        # Keeps the tenant in the ledger for as long as its memory is in use.
        self._tenant = tenant
        self._account = tenant._account
        self._region = Region(self._account, size, kind)
        self._account.adopt(self)

    @property
    def spare_bytes(self) -> int:
        """Bytes that are backed but hold nothing, and go to a neighbour that asks."""
        return 0

    def trim(self) -> None:
        """Give up the spare bytes, once the device's work has finished.

        >>> import kvcached
        >>> with kvcached.Tenant(device="cpu") as tenant:
        ...     pool = tenant.block_pool(100, 4096)
        ...     pool.free(pool.alloc(50))
        ...     pool.trim()
        ...     tenant.used_bytes
        0
        """
        with self._account.between_captures() as possible:
            if possible:
                self._trim()

    def close(self) -> None:
        """Give up the memory. What a view can still see stays until the last view is gone."""
        with self._account.releasing():
            self._trim()
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _trim(self) -> None:
        pass

    def _close(self) -> None:
        self._region.close()

    def _forked(self) -> None:
        self._region.forked()
