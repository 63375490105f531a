"""An engine's log, and what it says about a start-up or a failure."""

import asyncio
import os
import re
import shutil
import signal
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 64 << 20
_TAIL_BYTES = 128 << 10
_STAGES = {
    "reading its configuration": "non-default args",
    "starting its engine": "Initializing a V1 LLM engine",
    "loading weights": "Starting to load model|Loading model from scratch",
    "compiling": "Dynamo bytecode transform",
    "setting up its cache": "KV cache size",
    "capturing CUDA graphs": "Capturing CUDA graphs",
    "starting its API server": "init engine .* took",
}
_ERROR = re.compile(
    r"(?:\b\w*(?:Error|Exception|OutOfMemory|Unsupported)|\berror): "
    r"(?:\d+ validation errors? for .*\n)?.*"
)
_SECOND_HAND = re.compile("root cause|See stack trace|initialization failed")
_CORE_DIED = re.compile("engine core exited unexpectedly")


def printable(text: str, longest: int = 600) -> str:
    """One line with nothing in it that a terminal would obey."""
    words = "".join(each if each.isprintable() else " " for each in text).split()
    return " ".join(words)[:longest]


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path

    def begin(self) -> None:
        """Start afresh, keeping the log of the run before."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            self.path.replace(f"{self.path}.1")
        self.path.touch(mode=0o600)

    async def rotate_if_full(self) -> None:
        """In place, since the engine has it open. vLLM writes a line for every request."""
        with suppress(OSError):
            if self.path.stat().st_size > MAX_BYTES:
                await asyncio.to_thread(shutil.copy, self.path, f"{self.path}.1")
                os.truncate(self.path, 0)

    def stage(self) -> str:
        tail = self._tail()
        reached = [stage for stage, sign in _STAGES.items() if re.search(sign, tail)]
        return reached[-1] if reached else "importing vLLM"

    def cause_of_exit(self, status: int) -> str:
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        tail = self._tail()
        # vLLM logs errors that it has survived as warnings, with their tracebacks.
        errors = _ERROR.findall(re.sub(r"(?m)^.*\bWARNING \d.*\n", "", tail))
        # An engine's error is followed by the front end's, which only points back at it.
        first_hand = [error for error in errors if not _SECOND_HAND.search(error)]
        said = first_hand or _CORE_DIED.findall(tail) or errors or tail.strip().splitlines()
        return f"exited with status {status}" + (f": {printable(said[-1])}" if said else "")

    def _tail(self) -> str:
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(max(0, self.path.stat().st_size - _TAIL_BYTES))
            return re.sub(r"\x1b\[[\d;]*m", "", file.read().decode(errors="replace"))
        return ""
