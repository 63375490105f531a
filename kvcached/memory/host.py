"""How much host memory there is, within the limits of this process's control groups."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path("/")


@dataclass(frozen=True)
class _Group:
    limit: Path
    usage: Path
    inactive_key: str

    def limit_bytes(self) -> int | None:
        text = self.limit.read_text().strip()
        return None if text == "max" else int(text)

    def used_bytes(self) -> int:
        # The kernel drops idle file pages before it kills anything.
        inactive = _field(self.usage.with_name("memory.stat"), self.inactive_key)
        return int(self.usage.read_text()) - inactive


def total_bytes(root: Path = ROOT) -> int:
    limits = [limit for group in _groups(root) if (limit := group.limit_bytes()) is not None]
    return min([_meminfo(root, "MemTotal:"), *limits])


def free_bytes(root: Path = ROOT) -> int:
    room = [
        limit - group.used_bytes()
        for group in _groups(root)
        if (limit := group.limit_bytes()) is not None
    ]
    return max(0, min([_meminfo(root, "MemAvailable:"), *room]))


def _meminfo(root: Path, key: str) -> int:
    return _field(root / "proc/meminfo", key) * 1024


def _field(path: Path, key: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(key) + 1])


@cache
def _groups(root: Path) -> list[_Group]:
    """This process's memory control group and its ancestors, where they set a real limit."""
    groups = []
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, files = "", ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            mount = "memory"
            files = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
        else:
            continue
        own = Path(path.lstrip("/"))
        # A container sees its own group at the mount's root, whatever the path says.
        for relative in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / relative
            groups.append(_Group(folder / files[0], folder / files[1], files[2]))
    machine = _meminfo(root, "MemTotal:")
    return [g for g in groups if g.limit.exists() and (g.limit_bytes() or machine) < machine]
