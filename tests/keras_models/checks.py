"""Comparing a running engine with KerasHub."""

import random

import pytest

from tests.keras_models import presets
from tests.support import inline_engine

NEW_TOKENS = 6
_TOKENS = random.Random(0).choices(range(10, 300), k=60)
# The longest outgrows the window, and takes several steps of prefill.
PROMPTS = [_TOKENS[-2:], _TOKENS[-11:], _TOKENS[:50]]
SMALL_STEPS = {"max_num_batched_tokens": 32, "block_size": 16, "max_model_len": 256}


def cases(*always, extended):
    """Parameters. Those that mostly repeat the others are left to `make test-all`."""
    return [*always, *(pytest.param(each, marks=pytest.mark.extended) for each in extended)]


def start(in_vllm, preset, **options):
    options = {"dtype": "float32", **SMALL_STEPS, **options}
    in_vllm(inline_engine.start, f"keras_hub:{preset}", **options)


def assert_equals_keras(in_vllm, in_keras, preset, prompts=PROMPTS, tolerance=1e-4, slack=1):
    """First as a batch, then the last prompt alone, which by then is in the prefix cache.

    `tolerance` is for the chosen token's log-probability; the runners-up get `slack` times that.
    """
    expected = in_keras(presets.reference, preset, prompts, NEW_TOKENS)
    for first in (0, -1):
        results = in_vllm(
            inline_engine.generate,
            prompts[first:],
            max_tokens=NEW_TOKENS,
            logprobs=20,
            ignore_eos=True,
        )
        for result, (tokens, table) in zip(results, expected[first:], strict=True):
            assert result["tokens"] == tokens
            for token, step, row in zip(tokens, result["logprobs"], table, strict=True):
                assert step[token] == pytest.approx(row[token], abs=tolerance)
                assert list(step.values()) == pytest.approx(row[list(step)], abs=tolerance * slack)
    assert results[-1]["cached"] > 0
