"""A range of addresses, any part of which can be given memory."""

from typing import TYPE_CHECKING, Any

from kvcached.api.owner import MemoryOwner
from kvcached.api.region import as_bytes
from kvcached.errors import Misuse
from kvcached.memory.geometry import Extent

if TYPE_CHECKING:
    from kvcached.api.tenant import Tenant


class Buffer(MemoryOwner):
    """Bytes for `torch.from_dlpack`, `cupy.from_dlpack` or `numpy.from_dlpack`, with no copy.

    Only committed bytes may be touched: the others fault.

    >>> import kvcached, numpy
    >>> with kvcached.Tenant(device="cpu") as tenant:
    ...     buffer = tenant.buffer("64GiB")
    ...     buffer.commit(0, "1MiB")
    ...     print(numpy.from_dlpack(buffer)[:3])
    [0 0 0]
    """

    def __init__(self, tenant: "Tenant", size: int) -> None:
        self.size = size
        super().__init__(tenant, size, "buffer")

    def commit(self, offset: int | str, size: int | str, timeout: float | None = None) -> None:
        """Put zeroed memory behind this range. Bytes that are committed already keep their values.

        Waits for neighbours to make room, and raises OutOfMemory after `timeout` seconds.

        >>> import kvcached
        >>> with kvcached.Tenant(device="cpu", limit="1MiB") as tenant:
        ...     tenant.buffer("1GiB").commit(0, "2MiB")
        Traceback (most recent call last):
        kvcached.errors.OutOfMemory: ... may have at most 1.0 MiB...
        """
        self._region.commit(self._extents(offset, size), timeout, as_a_whole=False)

    def release(self, offset: int | str, size: int | str) -> None:
        """Give up a committed range, once the work queued on the device has finished.

        >>> import kvcached
        >>> with kvcached.Tenant(device="cpu") as tenant:
        ...     buffer = tenant.buffer("1GiB")
        ...     buffer.commit(0, "4MiB")
        ...     buffer.release("1MiB", "3MiB")
        ...     tenant.used_bytes
        1048576
        """
        with self._account.releasing(), self._region.lock:
            extents = self._extents(offset, size)
            for start, length in extents:
                if gaps := self._region.sparse.committed.gaps(start, start + length):
                    raise Misuse(f"Bytes {gaps[0][0]} to {gaps[0][1]} are not committed.")
            self._region.release(extents)

    def __dlpack__(self, **options: Any) -> Any:
        return self._region.view(0, self.size).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._region.view(0, self.size).__dlpack_device__()

    def _extents(self, offset: int | str, size: int | str) -> list[Extent]:
        start = as_bytes(self._account, offset, "offset")
        length = as_bytes(self._account, size, "size")
        if start + length > self.size:
            raise Misuse(f"Bytes {start} to {start + length} lie outside a buffer of {self.size}.")
        return [(start, length)] if length else []
