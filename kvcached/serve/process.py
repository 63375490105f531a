"""One `vllm serve` and everything that it starts."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kvcached.keras_models import names_preset
from kvcached.serve import guard
from kvcached.serve.config import ModelSpec

KEEP_ALIVE = 60
"""Seconds for which the gateway reuses an idle connection. Engines keep it for longer."""


def command(name: str, spec: ModelSpec, socket: Path, *, on_gpu: bool) -> list[str]:
    words = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", spec.model]
    words += ["--served-model-name", name, "--uds", str(socket)]
    words += ["--disable-access-log-for-endpoints", "/health,/metrics"]
    # Development mode, which has the routes for sleep, would turn these on as well.
    words += ["--no-log-error-stack", "--no-enable-scale-out"]
    if on_gpu:
        words += ["--enable-sleep-mode", "--sleep-mode-backend", "kvcached"]
    return [*words, *spec.args]


def environment(
    tenant: str, spec: ModelSpec, budget: str | None, gpus: Sequence[str], *, on_gpu: bool
) -> dict[str, str]:
    env = dict(os.environ)
    env.pop("VLLM_API_KEY", None)
    if folder := env.get("KVCACHED_DIR", "").strip():
        env["KVCACHED_DIR"] = str(Path(folder).expanduser().absolute())
    if gpus:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    env |= {"KVCACHED_CPU": str(int(not on_gpu)), "PYTHONUNBUFFERED": "1"} | spec.env
    sizes = {"BUDGET": budget, "FLOOR": spec.floor, "LIMIT": spec.limit, "WEIGHT": spec.weight}
    env |= {f"KVCACHED_{key}": value for key, value in sizes.items() if value is not None}
    plugins = ["kvcached", *filter(None, env.get("VLLM_PLUGINS", "").split(","))]
    plugins += [] if on_gpu else ["kvcached_cpu"]
    plugins += ["kvcached_keras"] if names_preset(spec.model) else []
    return env | {
        "ENABLE_KVCACHED": "true",
        "KVCACHED_IPC_NAME": tenant,
        "VLLM_PLUGINS": ",".join(dict.fromkeys(plugins)),
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(10 * KEEP_ALIVE),
    }


async def until(condition: Callable[[], object], timeout: float | None = None) -> bool:
    """Whether `condition` came true in time."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while not condition():
                await asyncio.sleep(0.01)
    return bool(condition())


class Process:
    """Runs in a process group of its own, whose leader kills the group if the launcher dies."""

    def __init__(self, words: Sequence[str], env: Mapping[str, str], folder: Path, log: Path):
        leader = [sys.executable, "-I", "-S", guard.__file__]
        with log.open("ab") as output:
            self._guard = subprocess.Popen(
                leader, stdin=subprocess.PIPE, stdout=output, stderr=output, process_group=0
            )
            try:
                self._engine = subprocess.Popen(
                    words,
                    env=env,
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=self._guard.pid,
                )
            except BaseException:
                self._guard.communicate()
                raise
        self.pid = self._engine.pid

    def status(self) -> int | None:
        return self._engine.poll()

    async def stop(self, grace: float) -> bool:
        """End the whole group. Returns whether TERM was enough for the engine."""
        try:
            self._engine.terminate()
            return await until(lambda: self.status() is not None, grace)
        finally:
            assert self._guard.stdin
            self._guard.stdin.close()
            ended = os.P_PID, self._guard.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT
            await until(lambda: os.waitid(*ended), 2 * guard.PATIENCE)
            # In case the guard was killed. It is not reaped yet, so its id cannot have been reused.
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.wait()
            await until(lambda: self.status() is not None, 30)
