"""Call functions in a long-lived child process, so that many tests share one import of vLLM."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock


@contextmanager
def remote_process(**env: str) -> Iterator[Callable[..., Any]]:
    """Yield `call(function, *args, **kwargs)`, which runs a module-level function in the child."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, env):
            pool.submit(int).result()  # The first call starts the child.
        yield lambda function, /, *args, **kwargs: pool.submit(function, *args, **kwargs).result()
