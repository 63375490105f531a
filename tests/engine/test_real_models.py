"""Real forward passes on the CPU platform, with and without kvcached."""

import os
import random
import signal
from contextlib import suppress
from unittest import mock

import pytest

import kvcached
from kvcached.sizes import MiB
from tests.support import inline_engine as engine
from tests.support.ledger import squeezed, tenant
from tests.support.shared_process import Pair, shared_process
from tests.support.tiny_models import VOCAB_SIZE, WINDOW, tiny_model
from tests.support.waiting import stop, wait_until

pytestmark = pytest.mark.engine

TINY = {"skip_tokenizer_init": True, "max_model_len": 512, "max_num_batched_tokens": 128}
TOKENS = {"max_tokens": 24, "ignore_eos": True, "detokenize": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("real")


@pytest.fixture
def pair(pytestconfig, tmp_path_factory, monkeypatch):
    pair = Pair(pytestconfig, tmp_path_factory, engine.INLINE_CPU)
    monkeypatch.setenv("KVCACHED_DIR", pair.ledger)
    yield pair
    pair.both(engine.stop)


def tiny_prompts():
    rng = random.Random(0)
    stems = [rng.choices(range(VOCAB_SIZE), k=3 * WINDOW) for _ in range(3)]
    return [
        rng.choice(stems) + rng.choices(range(VOCAB_SIZE), k=rng.randrange(1, 200))
        for _ in range(16)
    ]


def tokens(outputs):
    return [output["tokens"] for output in outputs]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"async_scheduling": False}),
        ("gemma2", {}),
        ("gemma3", {}),
        ("mistral", {}),
        ("gpt_oss", {}),
    ],
)
def test_greedy_tokens_equal_stocks_while_the_cache_grows_and_shrinks(pair, folder, kind, options):
    pair.both(engine.start, pair.stock(tiny_model, kind, folder), **TINY, **options)
    with squeezed("model", ["64M", "3M"]) as sizes:
        expected, found = map(tokens, pair.both(engine.generate, tiny_prompts(), **TOKENS))
        assert found == expected
        for _ in range(2):
            assert tokens(pair.elastic(engine.generate, tiny_prompts(), **TOKENS)) == expected
    assert max(sizes) > MiB


def test_a_real_model_gives_stocks_tokens_and_an_idle_one_gives_up_memory(pair):
    model, options = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {"max_model_len": 512, "dtype": "float32", "block_size": 16},
    )
    texts = ["The lighthouse keeper opened the door and " * n for n in (1, 3, 8)]
    pair.both(engine.start, model, **options)
    expected, found = map(tokens, pair.both(engine.generate, texts, max_tokens=16))
    assert found == expected
    before = tenant("model").used_bytes
    assert kvcached.set_limit("model", "7M")[0].used_bytes <= 7 * MiB < before
    again = pair.elastic(engine.generate, texts, max_tokens=16)
    assert tokens(again) == expected
    assert any(output["cached"] for output in again)


def check_that_a_silent_worker_hangs_nobody(elastic, pid):
    stop(pid)
    try:
        with pytest.raises(kvcached.LedgerError, match="has not answered"):
            kvcached.set_limit("model", "32M", timeout=0.5)
        with pytest.raises(Exception, match=r"(?i)engine"):
            elastic(engine.generate, tiny_prompts(), **TOKENS)
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def start_sharing_kv(model):
    """The model's second layer reads the first one's KV cache."""
    from vllm.model_executor.layers.attention import Attention

    initialize = Attention.__init__

    def sharing(*args, prefix, **kwargs):
        if ".1." in prefix:
            kwargs["kv_sharing_target_layer_name"] = prefix.replace(".1.", ".0.")
        initialize(*args, prefix=prefix, **kwargs)

    with mock.patch.object(Attention, "__init__", sharing):
        engine.start(model, **TINY)


def test_layers_that_share_kv_give_stocks_tokens(pair, folder):
    model = pair.stock(tiny_model, "llama", folder)
    pair.stock(engine.start, model, **TINY)
    unshared = tokens(pair.stock(engine.generate, tiny_prompts(), **TOKENS))
    pair.both(start_sharing_kv, model)
    with squeezed("model", ["64M", "1M"]):
        expected, found = map(tokens, pair.both(engine.generate, tiny_prompts(), **TOKENS))
    assert found == expected != unshared


@pytest.mark.parametrize("parallel", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_grow_and_shrink_together(pytestconfig, pair, folder, parallel):
    stock = pair.stock
    model = stock(tiny_model, "gemma3", folder)
    stock(engine.start, model, **TINY)
    expected = tokens(stock(engine.generate, tiny_prompts(), **TOKENS))
    # In a process of its own, as `vllm.LLM` runs by default.
    patience = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "10"}
    elastic = shared_process(pytestconfig, KVCACHED_CPU="1", **patience, **pair.variables)
    try:
        elastic(engine.start, model, **TINY, **{parallel: 2})
        with squeezed("model", ["64M", "2M"]):
            for _ in range(2):
                assert tokens(elastic(engine.generate, tiny_prompts(), **TOKENS)) == expected
        (trimmed,) = kvcached.trim("model")
        assert trimmed.used_bytes < MiB / 2
        if parallel == "tensor_parallel_size":
            check_that_a_silent_worker_hangs_nobody(elastic, trimmed.pid)
    finally:
        elastic(engine.stop)
        wait_until(lambda: tenant("model") is None)
