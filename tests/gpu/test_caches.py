"""Each kind of cache, and what reads it, gives stock's tokens while its blocks are moved about.

The functions that are not tests run in child processes.
"""

import itertools
from unittest import mock

import pytest

import kvcached
from tests.gpu.engines import (
    INLINE,
    ONE_AT_A_TIME,
    OPTIONS,
    STOCK,
    TOKENS,
    elastic,
    prompts,
    tokens,
)
from tests.support import inline_engine as engine
from tests.support.ledger import squeezed, tenant
from tests.support.remote import remote_process
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.gpu

LENGTH = 1200
SHORT = TOKENS | {"max_tokens": 48}
WIDE = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
"""So that a request fills more than a granule."""
NGRAM = {"speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 3}}
OFFLOAD = {"kv_offloading_size": 1}
TRITON = {"attention_backend": "TRITON_ATTN"}
CASES = {
    "mla": ("deepseek", {"attention_backend": "FLASH_ATTN_MLA"}),
    "mla-triton": ("deepseek", {"attention_backend": "TRITON_MLA"}),
    "mamba": ("mamba2", {}),
    "mamba-hybrid": ("nemotron_h", {"enable_prefix_caching": True}),
    "mamba-hybrid-uncached": ("nemotron_h", {"enable_prefix_caching": False}),
    "mamba-hybrid-ngram": ("nemotron_h", NGRAM),
    "convolution-hybrid": ("lfm2", {}),
    "linear-attention-hybrid": (
        "qwen3_5",
        {"additional_config": {"gdn_prefill_backend": "triton"}},
    ),
    "fp8": ("llama", {"kv_cache_dtype": "fp8"}),
    "int8": ("llama", {"kv_cache_dtype": "int8_per_token_head", **TRITON}),
    "LBHNC": ("gemma3", {}),
    "BLHNC": ("gemma3", {}),
    "BLNHC": ("llama", {}),
    "ngram": ("llama", NGRAM),
    "draft-model": ("llama", {"speculative_config": {"method": "draft_model"}}),
    "eagle": ("llama", {"speculative_config": {"method": "eagle"}}),
    "eagle-adaptive": (
        "llama",
        {"speculative_config": {"method": "eagle", "enable_adaptive_verification": True}},
    ),
}


def prepare(kind, folder, options):
    changes = WIDE if kind in ("llama", "gemma3", "nemotron_h") else {}
    model = tiny_model(kind, folder, **changes)
    if (speculation := options.get("speculative_config", {})).get("method") in (
        "draft_model",
        "eagle",
    ):
        draft = tiny_model(kind, folder / "draft", **changes)
        speculation = speculation | {"model": str(draft), "num_speculative_tokens": 3}
        if speculation["method"] == "eagle":
            speculation["draft_load_config"] = {"load_format": "dummy"}
        options = options | {"speculative_config": speculation}
    # Whole graphs, as in service, but without the minutes that torch.compile takes.
    graphs = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
    return model, OPTIONS | graphs | options


def room_for_requests(count):
    scheduler = engine.llm().llm_engine.engine_core.engine_core.scheduler
    request = mock.Mock(num_tokens=LENGTH + 100, num_output_placeholders=0)
    blocks = scheduler.kvcached.demand.blocks_for(request)
    (size,) = engine.llm().collective_rpc(
        lambda worker: worker.kvcached_rank.backing.geometry.bytes_for(1 + count * blocks)
    )
    return size


def generate_while_squeezed(batch, limit):
    """Shrink at fixed steps, with a request under way. Also gives how many live blocks moved."""
    from kvcached.engine.pool import ElasticPool

    llm_engine, steps, moved = engine.llm().llm_engine, itertools.count(1), []
    step, renumber = llm_engine.step, ElasticPool._renumber

    def squeeze_and_step():
        if next(steps) % 67 == 0:
            kvcached.set_limit("model", limit)
            kvcached.set_limit("model", None)
        return step()

    def count(pool, block, hole):
        moved.append(block.ref_cnt > 0)
        renumber(pool, block, hole)

    with (
        mock.patch.object(llm_engine, "step", squeeze_and_step),
        mock.patch.object(ElasticPool, "_renumber", count),
    ):
        return [engine.generate([prompt], **SHORT)[0] for prompt in batch], sum(moved)


def generate_in_turn(batch):
    return [engine.generate([prompt], **SHORT)[0] for prompt in batch]


def start_both(stock, call, model, options):
    """In turn, so that the second takes the kernels that the first has tuned."""
    stock(engine.start, model, **options, **STOCK)
    call(engine.start, model, **options)


@pytest.mark.parametrize("case", CASES)
def test_tokens_equal_stocks(ledger, tmp_path, case):
    env = INLINE | ({"VLLM_KV_CACHE_LAYOUT": case} if case.isupper() else {})
    # Every other prompt comes twice, and then hits the prefix cache.
    batch = [p for at, p in enumerate(prompts(24, LENGTH)) for _ in range(1 + at % 2)]
    with remote_process(**env) as stock, elastic(ledger, **env) as call:
        kind, options = CASES[case]
        model, options = stock(prepare, kind, tmp_path, options)
        start_both(stock, call, model, options | {"max_num_seqs": 16})
        expected = stock(generate_in_turn, batch)
        limit = call(room_for_requests, 3)
        outputs, moved = call(generate_while_squeezed, batch, limit)
        # How many drafts it verifies depends on timings taken at start, and rounding on that.
        exact = 1 if case == "eagle-adaptive" else None
        assert [t[:exact] for t in tokens(outputs)] == [t[:exact] for t in tokens(expected)]
        assert len({token for output in tokens(outputs) for token in output}) > 20
        assert [o["cached"] for o in outputs] == [o["cached"] for o in expected]
        with squeezed("model", ["1G", limit], pause=0.05) as sizes:
            crowd = call(engine.generate, prompts(96, LENGTH, 1), **SHORT)
        assert {len(output) for output in tokens(crowd)} == {SHORT["max_tokens"]}
        assert max(sizes[1::2], default=0) <= limit
        assert moved or case in ("mamba", "mamba-hybrid-uncached")
        for process in (stock, call):
            process(engine.stop)


def forget_the_gpus_cache():
    assert engine.llm().reset_prefix_cache()


@pytest.mark.parametrize("kind", ["llama", "gemma3", "nemotron_h"])
def test_a_reclaimed_prefix_comes_back_from_host_memory(ledger, tmp_path, kind):
    batch = prompts(24, LENGTH)
    with remote_process(**INLINE) as stock, elastic(ledger, **INLINE) as call:
        model, options = stock(prepare, kind, tmp_path, OFFLOAD | {"enable_prefix_caching": True})
        start_both(stock, call, model, options | ONE_AT_A_TIME)
        first = stock(generate_in_turn, batch)
        stock(forget_the_gpus_cache)
        second = stock(generate_in_turn, batch)
        limit = call(room_for_requests, 2)
        outputs, moved = call(generate_while_squeezed, batch, limit)
        assert tokens(outputs) == tokens(first)
        kvcached.trim("model")
        assert tenant("model").cached_bytes == 0
        outputs, moved_again = call(generate_while_squeezed, batch, limit)
        assert tokens(outputs) == tokens(second)
        hits, stock_hits = (sum(o["cached"] for o in run) for run in (outputs, second))
        assert hits >= 0.9 * stock_hits > 0.4 * sum(map(len, batch))
        assert moved and moved_again
        for process in (stock, call):
            process(engine.stop)


def test_offloading_is_right_while_the_cache_shrinks_under_its_transfers(ledger, tmp_path):
    """In a crowd, so the scores agree only as far as 16-bit rounding lets them."""
    batch, first_token = prompts(96, LENGTH), TOKENS | {"max_tokens": 1, "logprobs": 5}
    with elastic(ledger, **INLINE) as call:
        model, options = call(prepare, "llama", tmp_path, OFFLOAD)
        call(engine.start, model, **options | {"max_num_seqs": 16})
        with squeezed("model", ["1G", call(room_for_requests, 3)], pause=0.005):
            computed = call(engine.generate, batch, **first_token)
            kvcached.trim("model")
            loaded = call(engine.generate, batch, **first_token)
        assert sum(o["cached"] for o in loaded) > 0.8 * sum(map(len, batch))
        for before, after in zip(computed, loaded, strict=True):
            (token,), (logprobs,) = before["tokens"], after["logprobs"]
            assert logprobs[token] == pytest.approx(before["logprobs"][0][token], abs=0.3)
        call(engine.stop)
