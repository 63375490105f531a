from collections import Counter

import numpy as np
import pytest

from tests.cpu_platform import reference
from tests.support import inline_engine

pytestmark = pytest.mark.engine

PROMPT = reference.prompt(20)


@pytest.fixture(scope="module")
def model(call, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return call(reference.start_tiny, "llama", folder, max_num_seqs=64, max_model_len=128)


@pytest.fixture(scope="module")
def sample(call, model):
    def sample(prompts=(PROMPT,), **options):
        return [r["tokens"] for r in call(inline_engine.generate, list(prompts), **options)]

    return sample


@pytest.fixture(scope="module")
def odds(call, model):
    """The true probabilities of the first token."""
    return np.exp(call(reference.logprobs, model, [PROMPT])[0][-1])


def first_tokens(sample, **options):
    draws = sample(**{"n": 400, "max_tokens": 1, "seed": 1, "temperature": 1, **options})
    return Counter(tokens[0] for tokens in draws)


@pytest.mark.parametrize("temperature", [0.3, 1.0])
def test_samples_follow_the_tempered_distribution(sample, odds, temperature):
    tempered = odds ** (1 / temperature) / (odds ** (1 / temperature)).sum()
    counts = first_tokens(sample, temperature=temperature)
    for size in (1, 5, 50):
        likeliest = np.argsort(-odds)[:size]
        share = sum(counts[token] for token in likeliest) / counts.total()
        assert share == pytest.approx(tempered[likeliest].sum(), abs=0.08)


def test_top_k_top_p_and_min_p_keep_exactly_their_tokens(sample, odds):
    ranked = np.argsort(-odds)
    assert set(first_tokens(sample, n=100, top_k=3)) == set(ranked[:3])
    top_p = float(odds[ranked[:4]].sum() - 1e-4)
    assert set(first_tokens(sample, n=100, top_p=top_p)) == set(ranked[:4])
    min_p = float(odds[ranked[4]] / odds.max() - 1e-4)
    assert set(first_tokens(sample, n=100, min_p=min_p)) == set(ranked[:5])


def test_a_seed_gives_the_same_sample_in_any_batch(sample):
    [alone] = sample(temperature=1, seed=-7)
    assert sample([reference.prompt(9), PROMPT], temperature=1, seed=-7)[1] == alone
    assert sample(temperature=1, seed=8) != [alone]


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties_change_logits_as_defined(call, model, sample, penalty):
    allowed = [*PROMPT[:3], *range(20)]
    options = {"allowed_token_ids": allowed, "max_tokens": 40}
    [tokens] = sample(**options, **{penalty: 2.0})
    assert [tokens] != sample(**options)
    [table] = call(reference.logits, model, [PROMPT + tokens])
    for step, token in enumerate(tokens):
        logits = table[len(PROMPT) - 1 + step, allowed]
        counts = np.array([tokens[:step].count(candidate) for candidate in allowed])
        seen = np.isin(allowed, PROMPT + tokens[:step])
        penalised = {
            "presence_penalty": logits - 2 * (counts > 0),
            "frequency_penalty": logits - 2 * counts,
            "repetition_penalty": np.where(seen, np.minimum(logits / 2, logits * 2), logits),
        }
        assert token == allowed[penalised[penalty].argmax()]


def test_logit_bias_forces_and_forbids(sample, odds):
    assert sample(logit_bias={7: 100}, max_tokens=3) == [[7, 7, 7]]
    best, second = np.argsort(-odds)[:2].tolist()
    assert sample(logit_bias={best: -100}, max_tokens=1) == [[second]]


def test_min_tokens_holds_a_stop_token_back(sample):
    options = {"logit_bias": {7: 100}, "stop_token_ids": [7]}
    assert sample(**options) == [[7]]
    [tokens] = sample(**options, min_tokens=5)
    assert tokens.index(7) == 5 == len(tokens) - 1


def test_logprobs_and_prompt_logprobs_equal_transformers(call, model):
    [result] = call(inline_engine.generate, [PROMPT], max_tokens=4, logprobs=3, prompt_logprobs=2)
    sequence = PROMPT + result["tokens"]
    [table] = call(reference.logprobs, model, [sequence])
    steps = result["prompt_logprobs"] + result["logprobs"]
    for step, row, token in zip(steps, table[:-1], sequence[1:], strict=True):
        assert {token, row.argmax()} <= set(step)
        assert list(step.values()) == pytest.approx(row[list(step)], abs=1e-3)


def test_a_request_may_fill_the_whole_context(sample):
    assert [len(t) for t in sample([reference.prompt(120)], max_tokens=None)] == [8]
