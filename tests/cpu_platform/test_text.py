"""A real model, started with no options but a short warm-up."""

import re

import pytest

from tests.cpu_platform import reference
from tests.support import inline_engine
from tests.support.inline_engine import generate

pytestmark = pytest.mark.engine

MODEL = "distilbert/distilgpt2"
PROMPT = "The capital of France is"


@pytest.fixture(scope="module", autouse=True)
def engine(call):
    call(inline_engine.start, MODEL, kv_cache_memory_bytes=None)


def cache_tokens():
    cache = inline_engine.llm().llm_engine.vllm_config.cache_config
    return cache.num_gpu_blocks * cache.block_size


def refusal(**options):
    from vllm.exceptions import VLLMValidationError

    with pytest.raises(VLLMValidationError) as caught:
        generate([PROMPT], **options)
    return str(caught.value)


def test_the_default_cache_is_one_gibibyte(call):
    token_bytes = 6 * 2 * 768 * 4
    assert call(cache_tokens) * token_bytes == pytest.approx(1 << 30, rel=0.01)


def test_greedy_tokens_equal_transformers(call):
    [result] = call(generate, [PROMPT], max_tokens=8)
    [table] = call(reference.logits, MODEL, [result["prompt"] + result["tokens"]])
    assert result["tokens"] == table[-9:-1].argmax(-1).tolist()


def test_bad_words_are_avoided(call):
    [free] = call(generate, [PROMPT], max_tokens=4)
    phrase = " ".join(free["text"].split()[:2])
    [limited] = call(generate, [PROMPT], max_tokens=4, bad_words=[phrase])
    assert limited["tokens"][0] == free["tokens"][0]
    assert phrase not in limited["text"]


def test_structured_output_holds_even_against_min_tokens(call):
    pattern = r" [0-9]{2}-(red|blue)"
    [result] = call(generate, [PROMPT], regex=pattern, min_tokens=14)
    assert re.fullmatch(pattern, result["text"])
    assert result["finish_reason"] == "stop"


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_token_ids": list(range(1025))},
        {"logit_bias": dict.fromkeys(range(1025), 1.0)},
        {"stop_token_ids": list(range(128)), "min_tokens": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_request_beyond_the_samplers_limits_fails_alone(call, options):
    assert next(iter(options)) in call(refusal, **options)
    assert len(call(generate, [PROMPT], max_tokens=2)[0]["tokens"]) == 2
