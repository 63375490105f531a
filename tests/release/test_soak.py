import pytest

from tests.release import footprint, soak
from tests.support.remote import remote_process
from tests.support.tiny_models import tiny_model

pytestmark = [pytest.mark.engine, pytest.mark.extended]


@pytest.mark.timeout(1500)
def test_a_short_soak_passes(tmp_path):
    assert soak.soak(tmp_path, seconds=180, seed=1) == []


def test_the_checks_notice_a_wrong_token_and_a_leak(tmp_path):
    with remote_process() as call:
        model = call(tiny_model, "llama", tmp_path)
        every_token = [([1, 2, 3], [token]) for token in range(soak.VOCAB_SIZE)]
        assert call(soak.wrong_answers, model, every_token) == soak.VOCAB_SIZE - 1
    assert list(footprint.growth({"a: threads": 3}, {"a: threads": 4}, connections=9))
