"""The CUDA path on a real GPU: `pytest -m gpu`. Needs no network.

The functions that are not tests run in child processes, so that pytest's own never has a context.
"""

import json

import pytest

import kvcached
from kvcached.sizes import GiB, MiB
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
from tests.support.ledger import squeezed, tenant, watching
from tests.support.remote import remote_process
from tests.support.tiny_models import VOCAB_SIZE, tiny_model
from tests.support.waiting import wait_until

pytestmark = pytest.mark.gpu


def has_backend(name):
    import importlib.util

    return name != "FLASHINFER" or importlib.util.find_spec("flashinfer") is not None


def free_bytes():
    import torch

    return torch.cuda.mem_get_info()[0]


def use_a_buffer():
    import torch

    with kvcached.Tenant("job", "cuda:0") as job:
        buffer = job.buffer("512GiB")
        view, before = torch.from_dlpack(buffer), free_bytes()
        sums = []
        for _ in range(2):
            buffer.commit("100GiB", "2GiB")
            taken = before - free_bytes()
            part = view[100 * GiB : 102 * GiB]
            sums.append(part.view(torch.int64).any().item())
            for _ in range(200):
                part.add_(1)
            # With those kernels still queued: an unmap that did not wait would fault.
            buffer.release("100GiB", "2GiB")
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return sums, taken, before - free_bytes()


def highest_id_in_block_tables():
    def look(worker):
        tables = worker.model_runner.block_tables
        highest = max(int(table.max()) for table in tables.input_block_tables)
        return highest, worker.kvcached_rank.backing.ready

    return engine.llm().collective_rpc(look)[0]


def llm_call(method, *args):
    return getattr(engine.llm(), method)(*args)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with remote_process() as call:
        return {kind: call(tiny_model, kind, folder) for kind in ("llama", "gemma3")}


def test_memory_is_zero_comes_and_goes_and_is_released_only_after_queued_kernels(ledger):
    with remote_process(KVCACHED_DIR=str(ledger)) as call:
        nonzero, taken, left = call(use_a_buffer)
    assert nonzero == [False, False]
    assert taken >= 2 * GiB > 512 * MiB > left


@pytest.mark.parametrize(
    ("backend", "kind", "eager"),
    [
        ("FLASH_ATTN", "llama", False),
        ("FLASH_ATTN", "gemma3", True),
        ("TRITON_ATTN", "gemma3", True),
        ("FLASHINFER", "llama", True),
        ("FLEX_ATTENTION", "llama", True),
    ],
)
def test_tokens_equal_stocks_while_the_cache_grows_and_shrinks_without_pause(
    ledger, models, backend, kind, eager
):
    options = OPTIONS | ONE_AT_A_TIME | {"enforce_eager": eager, "attention_backend": backend}
    batch = prompts(10, 1800)
    with remote_process(**INLINE) as stock:
        if not stock(has_backend, backend):
            pytest.skip(f"{backend} is not installed")
        stock(engine.start, models[kind], **options, **STOCK)
        expected = tokens(stock(engine.generate, batch, **TOKENS))
        stock(engine.stop)
    with elastic(ledger, **INLINE) as call:
        call(engine.start, models[kind], **options)
        with squeezed("model", ["1G", "8M"], pause=0.15) as sizes:
            assert tokens(call(engine.generate, batch, **TOKENS)) == expected
        assert max(sizes) > 4 * MiB
        call(engine.stop)


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "TRITON_ATTN"])
def test_stale_tails_of_block_tables_fault_no_kernel(ledger, models, backend):
    with elastic(ledger, **INLINE) as call:
        options = OPTIONS | {"max_num_seqs": 64, "attention_backend": backend}
        call(engine.start, models["llama"], **options)
        short = prompts(64, 4)
        expected = tokens(call(engine.generate, short[:1], **TOKENS))
        call(engine.generate, prompts(64, 1800), **TOKENS)
        long_ids, _ = call(highest_id_in_block_tables)
        kvcached.trim("model")
        highest, backed = call(highest_id_in_block_tables)
        assert highest < backed < long_ids
        assert tokens(call(engine.generate, short[:1], **TOKENS)) == expected
        with squeezed("model", ["1G", "8M"], pause=0.02):
            assert len(call(engine.generate, short + prompts(64, 1800, 1), **TOKENS)) == 128
        call(engine.stop)


def test_two_untuned_engines_each_in_turn_fills_the_device(ledger, tmp_path):
    """Dummy weights, and 2 MiB of KV to a token so that a few requests fill any GPU."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 32,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "head_dim": 128,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = OPTIONS | {"kv_cache_memory_bytes": None, "load_format": "dummy"}
    options |= {"enforce_eager": True, "enable_sleep_mode": True, "max_num_batched_tokens": 2048}
    with elastic(ledger, "a") as a, elastic(ledger, "b") as b, remote_process() as onlooker:
        room = onlooker(free_bytes)
        for call in (a, b):
            call(engine.start, tmp_path, **options)
        room -= sum(each.fixed_bytes for each in kvcached.tenants())
        count = room // (1000 * 2 * MiB) + 8
        for seed, (name, call) in enumerate([("a", a), ("b", b), ("a", a)]):
            with watching(ledger) as peaks:
                call(engine.generate, prompts(count, 1800, seed), max_tokens=4, detokenize=False)
            assert peaks[name] > 0.6 * room
        b(llm_call, "sleep", 1)
        wait_until(lambda: tenant("b").state == "sleeping" and tenant("b").fixed_bytes < 256 * MiB)
        a(engine.generate, prompts(8, 1800, 9), max_tokens=4, detokenize=False)
        b(llm_call, "wake_up")
        assert len(b(engine.generate, prompts(4, 1800), max_tokens=4, detokenize=False)) == 4
        for call in (a, b):
            call(engine.stop)
