"""Checks of everything that kvcached depends on, each failure with its fix."""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import NamedTuple

from kvcached import extras
from kvcached.errors import KvcachedError, Unsupported
from kvcached.memory.device import cuda_device
from kvcached.settings import Settings, unknown_variables
from kvcached.sharing.folder import Folder
from kvcached.sharing.ledger import Reader
from kvcached.sizes import format_size
from kvcached.switches import switch

OK, NOTE, FAILED = "ok", "note", "failed"

_LOAD_PLUGIN = """
import sys
try:
    from vllm.plugins import load_general_plugins
    load_general_plugins()
    assert "kvcached.engine.plugin" in sys.modules, "vLLM did not load the plugin."
    from kvcached.engine import seams
    seams.check([*seams.GPU_WORKER, *seams.CPU_WORKER, seams.METRICS_REGISTRY])
except Exception as error:
    sys.exit(str(error))
"""


class Finding(NamedTuple):
    check: str
    status: str
    detail: str
    fix: str = ""


def examine() -> Iterator[Finding]:
    checks: dict[str, Callable[[], Iterator[tuple[str, ...]]]] = {
        "settings": _settings,
        "driver": _driver,
        "ledger": _ledger,
        "vllm": _vllm,
    }
    for name, check in checks.items():
        try:
            for finding in check():
                yield Finding(name, *finding)
        except (KvcachedError, ValueError) as error:
            # Our errors end with their own way out.
            yield Finding(name, FAILED, str(error))


def _settings() -> Iterator[tuple[str, ...]]:
    Settings.from_environment()
    for name in unknown_variables():
        yield NOTE, f"{name} means nothing to kvcached.", "Check its spelling."
    if switch("ENABLE_KVCACHED"):
        yield OK, "ENABLE_KVCACHED is on."
    else:
        yield NOTE, "ENABLE_KVCACHED is off here.", "Set it to true where vLLM starts."


def _driver() -> Iterator[tuple[str, ...]]:
    for ordinal in count():
        try:
            device = cuda_device(ordinal)
        except Unsupported as error:
            if switch("KVCACHED_CPU") and not ordinal:
                yield OK, "No GPU is needed: KVCACHED_CPU is on."
            elif not ordinal or "INVALID_DEVICE" not in str(error):
                fix = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or set KVCACHED_CPU=true."
                yield FAILED, str(error), fix
            return
        size = format_size(device.total_bytes)
        yield OK, f"cuda:{ordinal} ({device.key}, {size}) supports virtual memory."


def _ledger() -> Iterator[tuple[str, ...]]:
    folder = Folder.of(Settings.from_environment().folder)
    try:
        mode = folder.create()
        with tempfile.TemporaryDirectory(dir=folder.path) as scratch:
            os.mkfifo(Path(scratch, "bell"))
            Path(scratch, "row").write_bytes(bytes(4096))
        with closing(Reader(folder)) as reader:
            snapshot = reader.read()
    except OSError as error:
        fix = "Free space or fix its permissions, or choose another with KVCACHED_DIR."
        yield FAILED, f"{folder.path} cannot be used: {error.strerror}.", fix
        return
    who = "other users" if mode & 0o006 else "its group" if mode & 0o060 else "this user alone"
    yield OK, f"{folder.path} is open to {who}, and has {len(snapshot.rows)} live row(s)."
    for path, reason in snapshot.unreadable.items():
        fix = "Give all tenants the same kvcached version, and access to each other's files."
        yield FAILED, f"{path} cannot be read: {reason}.", fix
    if folder.private:
        fix = "To share with them, give all the same KVCACHED_DIR, mounted into each container."
        yield NOTE, "Other users and containers have ledgers of their own.", fix


def _vllm() -> Iterator[tuple[str, ...]]:
    extras.require("vllm")
    version = importlib.metadata.version("vllm")
    # In a process of its own, and on the CPU platform, so that no GPU is touched.
    env = os.environ | {"ENABLE_KVCACHED": "1", "KVCACHED_CPU": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    result = subprocess.run(
        [sys.executable, "-c", _LOAD_PLUGIN], env=env, capture_output=True, text=True
    )
    if result.returncode:
        fix = f"Reinstall both into one environment: {extras.install_command('vllm')}"
        yield FAILED, f"vLLM {version}: {result.stderr.strip().rpartition(chr(10))[2]}", fix
    else:
        yield OK, f"vLLM {version} loads the plugin, and has every hook that it needs."
