import functools

import pytest

from tests.support import inline_engine
from tests.support.remote import remote_process
from tests.support.tiny_models import tiny_model

from .nodes import two_nodes
from .servers import OPTIONS, SAMPLING, tiny_prompts


@pytest.fixture
def nodes(tmp_path):
    with two_nodes(tmp_path) as both:
        yield both


@pytest.fixture(scope="package")
def stock(tmp_path_factory):
    """`stock(kind)` gives a tiny model, and the tokens of stock vLLM on one rank."""
    folder = tmp_path_factory.mktemp("models")

    @functools.cache
    def stock(kind):
        model = call(tiny_model, kind, folder)
        call(inline_engine.start, model, skip_tokenizer_init=True, **OPTIONS)
        outputs = call(inline_engine.generate, tiny_prompts(), detokenize=False, **SAMPLING)
        call(inline_engine.stop)
        return model, [output["tokens"] for output in outputs]

    with remote_process(**inline_engine.INLINE_CPU) as call:
        yield stock
