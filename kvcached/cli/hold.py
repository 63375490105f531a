"""Runs a job that knows nothing of kvcached, in room made for it."""

import re
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from kvcached.api.account import Account
from kvcached.errors import Unsupported
from kvcached.memory import gauge
from kvcached.memory.device import Device, host_device, named_device
from kvcached.settings import NAME_CHARACTERS, Settings, parse_setting
from kvcached.sizes import Size, parse_size


def run_held(
    size: str, command: list[str], device_name: str | None, name: str | None, timeout: float | None
) -> int:
    """Return the job's exit status, as a shell would."""
    wanted, device = parse_size(size), _device(device_name)
    # The variables that describe one tenant are meant for the job, if for anyone.
    settings = replace(Settings.from_environment(), name=None, floor=Size(), limit=None)
    if name is not None:
        settings = replace(settings, name=parse_setting("name", name))
    default_name = re.sub(f"[^{NAME_CHARACTERS}]", "-", f"hold:{Path(command[0]).name[:40]}")
    with (
        closing(Account(device, settings, default_name)) as account,
        account.hold(wanted.of(device.total_bytes), timeout),
    ):
        return _run(command)


def _device(name: str | None) -> Device:
    try:
        device = named_device(name or "cuda:0")
    except Unsupported:
        if name:
            raise
        print("kvctl: there is no GPU, so the room is made in host memory.", file=sys.stderr)
        return host_device()
    try:
        gauge.read(device.key)
    except Unsupported:
        return device  # NVML cannot read unified memory, nor a MIG instance from every container.
    # Asking CUDA would cost this process a context.
    return replace(device, free_bytes=lambda: gauge.read(device.key).free_bytes)


def _run(command: list[str]) -> int:
    job: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def hand_on(number: int, _: object) -> None:
        (job.send_signal if job else early.append)(number)

    # Before the job starts, or a signal could leave it running without its room.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # The job inherits what `nohup` ignores.
            signal.signal(number, hand_on)
    try:
        # It gets what the shell opened for it. Our own descriptors close on exec.
        job = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        print(f"kvctl: cannot run {command[0]!r}: {error.strerror}.", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    # The terminal sends Ctrl-C to the job itself. The room must last until the job has ended.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for missed in early:
        job.send_signal(missed)
    status = job.wait()
    return status if status >= 0 else 128 - status
