"""The outside of a simulated engine. Imports nothing of vLLM."""

import itertools
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from .model import Shape, StepTime

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([f"{__package__}.server"])


@dataclass
class Result:
    """Times are `time.monotonic()`."""

    arrived_at: float
    first_token_at: float = 0.0
    finished_at: float = 0.0
    tokens: list = field(default_factory=list)
    cached: int = 0
    preemptions: int = 0
    error: str | None = None


@dataclass
class Setup:
    env: dict
    shape: Shape = field(default_factory=Shape)
    step_time: StepTime = field(default_factory=StepTime)
    checked: bool = True
    timeline: str | None = None
    devices: tuple | None = None
    """The fake GPU of each worker, with tensor, pipeline or data parallelism."""
    options: dict = field(default_factory=dict)
    """For vLLM's EngineArgs."""
    prepare: Callable | None = None
    """Called in the engine's process before it starts."""


def _serve(pipe, setup):
    from .server import serve

    serve(pipe, setup)


class SimulatedEngine:
    """Takes the fields of Setup. `ready()` waits for the start, and raises what stopped it."""

    serve = staticmethod(_serve)

    def __init__(self, env, **setup):
        self.setup = Setup(env, **setup)
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=self.serve, args=(theirs, self.setup), daemon=True)
        self._process.start()
        theirs.close()
        self._keys, self._lock = itertools.count(1), threading.Lock()
        self._started = Future()
        self._futures = {0: self._started}
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def pid(self):
        return self._process.pid

    def ready(self):
        self._started.result(300)
        return self

    def submit(self, prompts, max_tokens):
        """One future Result for each prompt. `max_tokens` is a number, or one for each."""
        counts = itertools.repeat(max_tokens) if isinstance(max_tokens, int) else max_tokens
        return self._send(list(zip(prompts, counts, strict=False)))

    def generate(self, prompts, max_tokens):
        return [future.result(120) for future in self.submit(prompts, max_tokens)]

    def call(self, function, *args):
        """Run `function(core, *args)` on the engine's thread, between steps."""
        return self._send([(function, args)])[0].result(120)

    def signal(self, number):
        os.kill(self.pid, number)

    def close(self):
        self._process.kill()
        self._process.join()
        self._reader.join()
        self._pipe.close()

    def __enter__(self):
        return self.ready()

    def __exit__(self, *error):
        self.close()

    def _send(self, items):
        with self._lock:
            batch = [(next(self._keys), *item) for item in items]
            futures = {key: Future() for key, *_ in batch}
            self._futures.update(futures)
            self._pipe.send(batch)
        return list(futures.values())

    def _read(self):
        try:
            while True:
                key, value = self._pipe.recv()
                future = self._futures.pop(key)
                (future.set_exception if isinstance(value, Exception) else future.set_result)(value)
        except (EOFError, OSError):
            while self._futures:
                self._futures.popitem()[1].set_exception(ChildProcessError("the engine has died"))
