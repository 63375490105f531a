"""Elastic KV-cache memory: several models share one GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvcached.api import BlockPool, Buffer, Tenant, cupy_allocator, torch_memory
    from kvcached.errors import (
        KvcachedError,
        LedgerError,
        Misuse,
        OutOfMemory,
        SettingError,
        Unsupported,
    )
    from kvcached.sharing.control import (
        TenantInfo,
        set_floor,
        set_limit,
        set_weight,
        tenants,
        trim,
    )

__all__ = [
    "BlockPool",
    "Buffer",
    "KvcachedError",
    "LedgerError",
    "Misuse",
    "OutOfMemory",
    "SettingError",
    "Tenant",
    "TenantInfo",
    "Unsupported",
    "cupy_allocator",
    "set_floor",
    "set_limit",
    "set_weight",
    "tenants",
    "torch_memory",
    "trim",
]


def __getattr__(name: str) -> Any:
    # On demand, since every vLLM and torch process imports this package for its entry points.
    if name in __all__:
        for module in ("errors", "sharing.control", "api"):
            if hasattr(found := import_module(f"kvcached.{module}"), name):
                return getattr(found, name)
    raise AttributeError(f"module 'kvcached' has no attribute {name!r}")
