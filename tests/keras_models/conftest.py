import functools

import pytest

from tests.keras_models import presets
from tests.support.inline_engine import INLINE_CPU, stop
from tests.support.remote import remote_process
from tests.support.shared_process import shared_process


@pytest.fixture(scope="package")
def cache_env(tmp_path_factory):
    return {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("vllm_cache"))}


@pytest.fixture(scope="package")
def in_keras(cache_env):
    """Calls a function in a process that has Keras."""
    env = {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "cpu", "OMP_NUM_THREADS": "1"}
    with remote_process(**env, **cache_env) as call:
        yield call


@pytest.fixture(scope="package")
def in_vllm(pytestconfig, cache_env):
    """Calls a function in a process that has vLLM, and in which Keras could be imported."""
    call = shared_process(pytestconfig, KERAS_BACKEND="torch", **INLINE_CPU, **cache_env)
    yield call
    call(stop)


@pytest.fixture(scope="package")
def tiny(in_keras, tmp_path_factory):
    """Gives the path of a tiny preset by name, saved and converted on first use."""
    folder = tmp_path_factory.mktemp("presets")
    save = functools.cache(lambda name: in_keras(presets.save, name, folder))

    def tiny(name, dtype="float32"):
        in_keras(presets.convert, save(name), dtype)
        return save(name)

    return tiny
