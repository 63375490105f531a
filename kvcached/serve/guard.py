"""Leads an engine's process group, and ends it once its own input closes.

That happens when the launcher is done with the engine, or has died. This file runs as a script,
with only the standard library.
"""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

PATIENCE = 5.0


def _others() -> dict[int, bytes]:
    """The command line of each other live process in the group."""
    found = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):  # noqa: PTH208
        with suppress(OSError):
            if os.getpgid(pid) == os.getpid() != pid:
                found[pid] = Path(f"/proc/{pid}/cmdline").read_bytes()
    return {pid: command for pid, command in found.items() if command}


def main() -> None:
    os.read(0, 1)
    deadline = time.monotonic() + PATIENCE
    while (others := _others()) and time.monotonic() < deadline:
        for pid, command in others.items():
            # Left to the last, it removes the shared memory of the rest: vLLM's queues are large.
            if b"multiprocessing.resource_tracker" not in command:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
