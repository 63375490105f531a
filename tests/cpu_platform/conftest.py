import pytest

from tests.support import inline_engine
from tests.support.shared_process import shared_process


@pytest.fixture(scope="package")
def call(pytestconfig):
    call = shared_process(pytestconfig, **inline_engine.INLINE_CPU)
    yield call
    call(inline_engine.stop)
