"""A real `kvctl serve`, over real engines or over mock ones."""

import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import httpx
import psutil
import yaml
from typer.testing import CliRunner

import kvcached
from kvcached.cli.kvctl import app
from kvcached.serve import rendezvous
from tests.support.waiting import wait_until

KVCTL = Path(sys.executable).with_name("kvctl")
_NVML = """
from types import SimpleNamespace
class NVMLError(Exception): pass
NVMLError_LibraryNotFound = NVMLError_DriverNotLoaded = NVMLError_NotFound = NVMLError
NVMLError_NoPermission = NVMLError
FREE = {free}
nvmlInit = lambda: None
nvmlDeviceGetCount = lambda: len(FREE)
nvmlDeviceGetHandleByIndex = int
nvmlDeviceGetUUID = "GPU-{{}}".format
nvmlDeviceGetHandleByUUID = lambda uuid: int(uuid[4:])
nvmlDeviceGetName = str
nvmlMemory_v2 = 2
nvmlDeviceGetMemoryInfo = lambda n, version: SimpleNamespace(free=FREE[n], total=0, reserved=0)
"""


def _mock_modules(folder, free_by_gpu):
    """A PYTHONPATH on which `vllm serve` is the mock engine, and NVML has these GPUs."""
    cli = folder / "vllm/entrypoints/cli"
    cli.mkdir(parents=True, exist_ok=True)
    (folder / "vllm/__init__.py").touch()
    (cli / "main.py").write_text("from tests.serve.mock_engine import main\nmain()\n")
    (folder / "pynvml.py").write_text(_NVML.format(free=list(free_by_gpu)))
    return os.pathsep.join(map(str, (folder, Path(__file__).parents[2])))


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Server:
    def __init__(self, folder, models, settings):
        self.folder, self.file = folder, folder / "models.yaml"
        self.env = {"KVCACHED_DIR": str(folder / "ledger")}
        self.settings = {"listen": 0, "logs": "logs", **settings}
        self.write(models)

    def write(self, models, **settings):
        content = self.settings | settings | {"models": models}
        self.file.write_text(yaml.safe_dump(content, sort_keys=False))

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def log(self, name):
        return (self.folder / f"logs/{name}.log").read_text()

    def _in_its_ledger(self):
        # Undoing a patch empties the environment for a moment, which other threads would see.
        is_set = self.env.items() <= os.environ.items()
        return nullcontext() if is_set else mock.patch.dict(os.environ, self.env)

    def status(self):
        assert self.process.poll() is None, self.output
        with self._in_its_ledger(), suppress(kvcached.KvcachedError):
            return rendezvous.call(self.file, "status")

    def engines(self):
        return {engine["name"]: engine for engine in self.status()["engines"]}

    def states(self):
        return {name: engine["state"] for name, engine in self.engines().items()}

    def tenants(self):
        with self._in_its_ledger():
            return {tenant.ipc: tenant for tenant in kvcached.tenants()}

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def kvctl(self, *words):
        return CliRunner().invoke(app, list(map(str, words)), env=self.env)

    def complete(self, model, prompt="hello", **body):
        return self.http.post("/v1/completions", json={"model": model, "prompt": prompt, **body})

    def echo(self, model):
        return self.http.post("/tokenize", json={"model": model}).raise_for_status().json()

    @contextmanager
    def held_stream(self, model, gate):
        """A stream that is under way. Yields a function that lets it end, and checks it."""
        body = {"model": model, "prompt": f"hold {gate} end", "stream": True}
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            lines = filter(None, response.iter_lines())
            assert '" hold"' in next(lines)

            def finish():
                gate.touch()
                *_, last, done = lines
                assert '" end"' in last and done == "data: [DONE]"

            yield finish


@contextmanager
def serving(folder, models, *, real=False, gpus=(), wait=True, env=(), kvctl=KVCTL, **settings):
    server = Server(folder, models, settings)
    variables = os.environ | server.env | dict(env)
    if not real:
        variables.pop("CUDA_VISIBLE_DEVICES", None)
        variables["PYTHONPATH"] = _mock_modules(folder / "mocks", gpus)
    command = [kvctl, "serve", server.file]
    with (
        (folder / "output").open("w") as output,
        subprocess.Popen(command, env=variables, stdout=output, stderr=output) as server.process,
    ):
        try:
            status = wait_until(server.status)
            server.address, server.grpc = status["listen"], status.get("grpc")
            server.url = f"http://{server.address}"
            if wait:
                wait_until(lambda: server.status()["status"] == "serving", 400 if real else 30)
            keys = [("Authorization", f"Bearer {key}") for key in settings.get("api_keys", ())]
            with httpx.Client(
                base_url=server.url, headers=keys, timeout=120, trust_env=False, verify=False
            ) as server.http:
                yield server
        finally:
            server.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.process.wait(20)
            server.process.kill()
    assert "Traceback" not in server.output, server.output
