"""What a `kvctl serve` takes of the machine, and whether that has grown."""

from contextlib import suppress
from pathlib import Path

import psutil


def measure(server, model):
    """Of the gateway, and of the two processes of one model's engine."""
    pids = {
        "gateway": server.process.pid,
        "front end": server.engines()[model]["pid"],
        "worker": server.tenants()[model].pid,
    }
    figures = {
        "all: processes": len(server.descendants()),
        "all: ledger files": len(list(Path(server.env["KVCACHED_DIR"]).iterdir())),
    }
    for name, pid in pids.items():
        process = psutil.Process(pid)
        memory, targets = process.memory_info(), []
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                targets.append(str(descriptor.readlink()))
        sockets = sum(target.startswith("socket:") for target in targets)
        figures |= {
            f"{name}: MiB": (memory.rss - memory.shared) >> 20,
            f"{name}: threads": process.num_threads(),
            f"{name}: sockets": sockets,
            f"{name}: other descriptors": len(targets) - sockets,
        }
    return figures


def growth(before, after, connections):
    """Heaps settle within a few per cent, and up to `connections` idle ones are kept for reuse."""
    for key, start in before.items():
        slack = {"MiB": max(2, start // 50), "sockets": connections}.get(key.partition(": ")[2], 0)
        if after[key] > start + slack:
            yield f"{key} grew from {start} to {after[key]}."
