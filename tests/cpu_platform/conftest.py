import pytest

from tests.support.inline_engine import INLINE_CPU
from tests.support.remote import remote_process


@pytest.fixture(scope="package")
def call():
    with remote_process(**INLINE_CPU) as call:
        yield call
