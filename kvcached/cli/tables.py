"""Tenants as a table."""

from rich import box
from rich.table import Table
from rich.text import Text

from kvcached.sharing.control import TenantInfo
from kvcached.sizes import format_size


def short_device(device: str) -> str:
    """Enough of a GPU's UUID to tell it from the others."""
    return device[:12]


def tenant_table(tenants: list[TenantInfo]) -> Table | Text:
    if not tenants:
        return Text("No tenants are running.")
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in ("name", "device", "pid", "state"):
        table.add_column(heading, overflow="fold")
    for heading in ("KV", "live", "cached", "fixed", "floor", "limit", "weight"):
        table.add_column(heading, justify="right", no_wrap=True)
    for tenant in tenants:
        sizes = tenant.used_bytes, tenant.live_bytes, tenant.cached_bytes, tenant.fixed_bytes
        cells = [tenant.ipc, short_device(tenant.device), str(tenant.pid), tenant.state]
        cells += map(format_size, sizes)
        cells.append(format_size(tenant.floor_bytes) if tenant.floor_bytes else "-")
        cells.append("-" if tenant.limit_bytes is None else format_size(tenant.limit_bytes))
        table.add_row(*map(Text, [*cells, f"{tenant.weight:g}"]))
    return table
