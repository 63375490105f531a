"""Elastic memory without vLLM. Import these names from `kvcached`."""

from kvcached.api.block_pool import BlockPool
from kvcached.api.buffer import Buffer
from kvcached.api.frameworks import cupy_allocator, torch_memory
from kvcached.api.tenant import Tenant

__all__ = ["BlockPool", "Buffer", "Tenant", "cupy_allocator", "torch_memory"]
