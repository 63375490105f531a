"""Call functions in a long-lived child process, so that many tests share one import of vLLM."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any


def _set_environment(env: dict[str, str]) -> None:
    os.environ.update(env)


@contextmanager
def remote_process(**env: str) -> Iterator[Callable[..., Any]]:
    """Yield `call(function, *args, **kwargs)`, which runs a module-level function in the child."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _set_environment, (env,)) as pool:
        yield lambda function, /, *args, **kwargs: pool.submit(function, *args, **kwargs).result()
