"""Where converted presets are kept, and when one is converted again."""

import fcntl
import hashlib
import importlib.metadata
import logging
import os
import re
import shutil
import subprocess
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kvcached import extras

logger = logging.getLogger(f"vllm.{__name__}")

GRAPH_FILE = "graph.py"
ERROR_FILE = "error.txt"

_in_use: dict[Path, int] = {}
"""For each preset, a descriptor of the folder that this process serves it from."""


def root() -> Path:
    from vllm import envs

    return Path(envs.VLLM_CACHE_ROOT).resolve() / "keras_hub"


def convert_in_subprocess(preset: str, dtype: str, folder: Path) -> None:
    # -P keeps the working directory off the import path, where a `keras` folder would shadow Keras.
    command = [sys.executable, "-P", "-m", f"{__package__}.convert", preset, dtype, str(folder)]
    env = {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "-1"}
    status = subprocess.run(command, env=os.environ | env, stdin=subprocess.DEVNULL).returncode
    if status:
        error = folder / ERROR_FILE
        crash = f"its conversion ended with status {status}, perhaps for want of host memory."
        cause = error.read_text() if error.exists() else crash
        raise ValueError(f"Cannot serve the KerasHub preset {preset}: {cause}")


def converted(
    preset: str, dtype: str, convert: Callable[[str, str, Path], None] = convert_in_subprocess
) -> Path:
    """The folder that holds the current content of `preset` in `dtype`, converted if need be.

    The folder's name changes with the content. vLLM keys its compile cache on that name, so an
    edited preset cannot meet code compiled for an earlier one.
    """
    if preset.startswith("~"):
        preset = str(Path(preset).expanduser())
    is_local = "://" not in preset and Path(preset).is_dir()
    source = str(Path(preset).resolve()) if is_local else preset
    label = re.sub(r"[^\w.-]", "_", Path(source).name)[:64]
    versions = root() / f"{label}-{dtype}-{_digest(source)}"
    converter = _converter_version()
    content = _file_states(Path(source)) if is_local else _remote_version(preset)
    folder = versions / _digest(converter, content)

    root().mkdir(parents=True, exist_ok=True)
    with Path(f"{versions}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            logger.info("Converting the KerasHub preset %s, once, into %s", preset, folder)
            # The name is unique because a converter may outlive the engine that started it.
            partial = versions / f"partial-{uuid.uuid4().hex}"
            partial.mkdir(parents=True)
            try:
                # By its path, or KerasHub would prefer a built-in preset of the same name.
                convert(source, dtype, partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        if (earlier := _in_use.get(versions)) is not None:
            os.close(earlier)
        _in_use[versions] = os.open(folder, os.O_RDONLY)
        fcntl.flock(_in_use[versions], fcntl.LOCK_SH)
        _remove_unused(versions)
    return folder


def _remove_unused(versions: Path) -> None:
    """An engine that is starting from an earlier version, or may reload it, holds its lock."""
    for folder in versions.glob("*"):
        descriptor = os.open(folder, os.O_RDONLY)
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _converter_version() -> list[object]:
    extras.require("keras")
    libraries = [importlib.metadata.version(x) for x in ("keras-hub", "keras", "torch")]
    sources = sorted((Path(__file__).parent / "convert").rglob("*"))
    return [*libraries, *(x.read_bytes() for x in sources if x.suffix in (".py", ".jinja"))]


def _file_states(folder: Path) -> list[object]:
    # Unlike the modification time, the change time cannot be carried over by a copy.
    files = {path: path.stat() for path in sorted(folder.rglob("*")) if path.is_file()}
    return [(str(path), x.st_size, x.st_mtime_ns, x.st_ctime_ns) for path, x in files.items()]


def _remote_version(preset: str) -> str:
    """Something that changes whenever the preset does. Both hubs put the version in the path."""
    scheme, _, handle = preset.rpartition("://")
    try:
        if scheme == "hf":
            import huggingface_hub

            return str(huggingface_hub.hf_hub_download(handle, "config.json"))
        if scheme == "kaggle":
            import kagglehub

            return str(kagglehub.model_download(handle, "config.json"))
    except Exception as error:
        raise ValueError(f"Cannot fetch the KerasHub preset {preset}: {error}") from error
    # KerasHub's version pins a built-in name. Other stores have no version to ask for.
    return uuid.uuid4().hex if scheme else "built-in"
