"""Child processes for inline engines that last the whole run, so that each imports vLLM once."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support import inline_engine
from tests.support.remote import remote_process

_CALLS = pytest.StashKey[dict]()


@functools.cache
def _make_starts_cheap():
    gc.disable()
    # Before any fork, so that engines and ranks do not each import them.
    import vllm.entrypoints.llm
    import vllm.model_executor.models.llama
    import vllm.v1.worker.gpu_worker  # noqa: F401
    from vllm.model_executor.models import registry

    # vLLM would import itself anew in a subprocess to inspect each architecture.
    registry._run_in_subprocess = lambda inspect: inspect()
    # Every start and stop would search all that has been imported for garbage, several times.
    gc.freeze()
    gc.freeze = gc.unfreeze = lambda: None
    gc.enable()


def _run(function, /, *args, **kwargs):
    _make_starts_cheap()
    return function(*args, **kwargs)


def shared_process(config: pytest.Config, **env: str):
    """The `call` of a `remote_process`. There is one for each `env`."""
    calls, key = config.stash.setdefault(_CALLS, {}), frozenset(env.items())
    if key not in calls:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        call = stack.enter_context(remote_process(**env))
        stack.callback(call, inline_engine.stop)
        calls[key] = functools.partial(call, _run)
    return calls[key]


class Pair:
    """Stock vLLM in one process, and in another vLLM with kvcached as the tenant "model"."""

    def __init__(self, config, tmp_path_factory, env):
        self.ledger = str(tmp_path_factory.getbasetemp() / "pair")
        self.variables = {
            "ENABLE_KVCACHED": "1",
            "KVCACHED_DIR": self.ledger,
            "KVCACHED_IPC_NAME": "model",
        }
        self.stock = shared_process(config, **env)
        self.elastic = shared_process(config, **env, **self.variables)

    def both(self, function, /, *args, **kwargs):
        """Call it in both at once. Returns stock's result first."""
        with ThreadPoolExecutor(1) as thread:
            stock = thread.submit(self.stock, function, *args, **kwargs)
            elastic = self.elastic(function, *args, **kwargs)
            return stock.result(), elastic
