"""vLLM's real GPU worker and runner, with torch.cuda mocked over the fake driver.

The functions that are not tests run in a child process, one engine after another.
"""

import functools
import gc
import os
import tempfile
from unittest import mock

import pytest

import kvcached
from kvcached.sizes import GiB, MiB
from tests.support import mocked_gpu
from tests.support.fake_driver import FakeDriver
from tests.support.ledger import squeezed, tenant
from tests.support.remote import remote_process
from tests.support.simulated import Shape, SimulatedEngine
from tests.support.simulated.load import prompts
from tests.support.waiting import wait_until

pytestmark = pytest.mark.engine

CAPACITY, CONTEXT, WEIGHTS, ACTIVATIONS = 16 * GiB, 300 * MiB, 4 * GiB, 512 * MiB
SMALLEST = 4 * MiB
HYBRID = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"] * 2,
    "sliding_window": 32,
}
WIDE = {"hidden_size": 64, "num_attention_heads": 64, "num_key_value_heads": 64, "head_dim": 128}
"""A MiB to a block."""


@pytest.fixture(scope="module")
def fake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    driver = FakeDriver(folder, CAPACITY, accounting_only=True, context_bytes=CONTEXT)
    return driver, driver.env | {"KVCACHED_DIR": str(folder / "ledger")}


@pytest.fixture(scope="module")
def child(fake):
    with remote_process(ENABLE_KVCACHED="1", KVCACHED_IPC_NAME="model", **fake[1]) as call:
        yield call


@pytest.fixture
def elastic(child, fake, monkeypatch):
    driver, env = fake
    monkeypatch.setenv("KVCACHED_DIR", env["KVCACHED_DIR"])
    yield child
    child(stop)
    driver.set_outsider(0)
    assert driver.violations == 0
    assert tenant("model") is None
    assert driver.used() == CONTEXT


@pytest.fixture
def neighbour(fake):
    """A simulated engine with 8 MiB blocks on the same GPU."""
    env = fake[1] | {"ENABLE_KVCACHED": "1", "KVCACHED_IPC_NAME": "neighbour"}
    with SimulatedEngine(env, shape=Shape(kv_heads=512, head_size=128), checked=False) as engine:
        yield engine


@functools.cache
def gpu():
    return mocked_gpu.install(weight_bytes=WEIGHTS, activation_bytes=ACTIVATIONS)


running = []


def start(config=(), env=(), **options):
    stop()
    gpu()
    import vllm

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, env):
        arguments = mocked_gpu.tiny_llama(folder, checkpoint_bytes=WEIGHTS, **dict(config))
        running.append(vllm.LLM(**arguments | {"block_size": 16} | options))
    return core().vllm_config.cache_config.num_gpu_blocks


def stop():
    if running:
        running.pop().llm_engine.engine_core.shutdown()
    gpu().on_profile = gpu().on_attention = None
    gc.collect()
    gpu().allocator.empty_cache()


def core():
    return running[0].llm_engine.engine_core.engine_core


def generate(batch, max_tokens=4):
    """Returns how many attention calls had their block tables checked, stale tails included."""
    from vllm import SamplingParams

    calls = []
    gpu().on_attention = lambda call: calls.append(call.unbacked_blocks())
    batch = [{"prompt_token_ids": [token % 512 for token in prompt]} for prompt in batch]
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, detokenize=False)
    results = running[0].generate(batch, params, use_tqdm=False)
    assert all(len(result.outputs[0].token_ids) == max_tokens for result in results)
    assert not any(calls)
    return len(calls)


def llm_call(method, *args):
    return getattr(running[0], method)(*args)


def bound_views():
    layers = core().vllm_config.compilation_config.static_forward_context
    # The number of blocks differs, and is the first dimension.
    return {
        name: (layer.kv_cache.shape[1:], layer.kv_cache.stride(), layer.kv_cache.dtype)
        for name, layer in layers.items()
    }


def torch_cap():
    return int(gpu().memory_fractions[-1] * CAPACITY)


def start_while_the_outsider_changes(before, during):
    gpu().driver.set_outsider(before)
    stop()

    def change():
        gpu().driver.set_outsider(during)

    with mock.patch(f"{__name__}.stop"):
        gpu().on_profile = change
        return start()


def sleep_while_an_outsider_grows():
    from vllm.device_allocator.cumem import CuMemAllocator

    original = CuMemAllocator.instance.sleep

    def sleep(*args, **kwargs):
        original(*args, **kwargs)
        gpu().driver.set_outsider(2 * WEIGHTS)

    with mock.patch.object(CuMemAllocator.instance, "sleep", sleep):
        running[0].sleep(1)


def contexts_when_claim_was_granted():
    from kvcached.sharing.member import Member

    seen, claim = [], Member.claim_fixed

    def spy(member, size):
        claim(member, size)
        seen.append((size, gpu().driver.contexts()))

    gpu()
    with mock.patch.object(Member, "claim_fixed", spy):
        start()
    return seen[0]


def start_an_encoder():
    stop()
    from vllm import EngineArgs
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor import UniProcExecutor

    bert = {"architectures": ["BertModel"], "model_type": "bert", "max_position_embeddings": 512}
    with tempfile.TemporaryDirectory() as folder:
        arguments = mocked_gpu.tiny_llama(folder, **bert) | {"max_num_batched_tokens": 512}
        config = EngineArgs(**arguments, enforce_eager=True).create_engine_config()
        encoder = EngineCore(config, UniProcExecutor, False)
    seen = kvcached.tenants(), torch_cap(), hasattr(encoder.scheduler, "kvcached")
    encoder.shutdown()
    return seen


def test_a_start_claims_its_weights_before_it_has_a_context_and_then_settles(elastic, fake):
    size, contexts = elastic(contexts_when_claim_was_granted)
    assert (size, contexts) == (WEIGHTS + 2 * GiB, set())
    wait_until(lambda: tenant("model").state == "idle")
    model = tenant("model")
    assert (model.device, model.used_bytes) == (fake[0].uuid(), SMALLEST)
    assert model.fixed_bytes == pytest.approx(WEIGHTS + ACTIVATIONS + GiB, abs=8 * MiB)
    assert WEIGHTS + ACTIVATIONS < elastic(torch_cap) < model.fixed_bytes
    assert fake[0].calling_threads("cuMemSetAccess") >= {"kvcached-mapper"}


def test_capacity_is_that_of_a_solo_start_whatever_neighbours_do_during_profiling(elastic):
    solo = elastic(start)
    assert solo * 16 * 1024 > 0.95 * CAPACITY - WEIGHTS - ACTIVATIONS - 2 * GiB
    assert elastic(start_while_the_outsider_changes, 0, 6 * GiB) == solo
    assert elastic(start_while_the_outsider_changes, 6 * GiB, 0) == solo


def test_views_equal_stocks_for_each_layout_and_dtype(elastic, fake):
    cases = [
        ({}, {"VLLM_KV_CACHE_LAYOUT": layout}, dtype)
        for layout, dtype in (
            ("LBNHC", "auto"),
            ("LBHNC", "fp8"),
            ("BLNHC", "fp8"),
            ("BLHNC", "auto"),
        )
    ] + [(HYBRID, {}, "auto")]
    ours = []

    def options(dtype):
        backend = "TRITON_ATTN" if dtype == "fp8" else "FLASH_ATTN"
        return {"kv_cache_dtype": dtype, "attention_backend": backend, "enforce_eager": True}

    for config, env, dtype in cases:
        elastic(start, config, env, **options(dtype))
        ours.append(elastic(bound_views))
    elastic(stop)
    with remote_process(**fake[1]) as stock:
        for (config, env, dtype), views in zip(cases, ours, strict=True):
            stock(start, config, env, **options(dtype))
            assert stock(bound_views) == views


@pytest.mark.parametrize("config", [WIDE, HYBRID | WIDE], ids=["full", "hybrid"])
def test_no_kernel_is_given_an_unbacked_block_not_even_in_a_stale_tail(elastic, fake, config):
    elastic(start, config)
    elastic(generate, prompts(4, 450))
    assert tenant("model").used_bytes > 60 * MiB
    kvcached.trim("model")
    assert elastic(generate, prompts(1, 5))
    unmapped = fake[0].calls()["cuMemUnmap"]
    with squeezed("model", ["48M", "1G"]):
        for seed in range(2):
            assert elastic(generate, prompts(6, range(10, 200), seed), 10)
    assert fake[0].calls()["cuMemUnmap"] > unmapped


@pytest.mark.extended
def test_a_linear_attention_hybrid_grows_and_shrinks_with_no_hole_in_its_tables(elastic, fake):
    config = {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 16,
    }
    options = {"additional_config": {"gdn_prefill_backend": "triton"}, "max_model_len": 2048}
    elastic(start, config, enforce_eager=True, **options)
    smallest, unmapped = tenant("model").used_bytes, fake[0].calls()["cuMemUnmap"]
    assert elastic(generate, prompts(8, 1200))
    assert tenant("model").used_bytes > smallest
    with squeezed("model", ["16M", "1G"]):
        assert elastic(generate, prompts(8, 1200, seed=1), 10)
    assert fake[0].calls()["cuMemUnmap"] > unmapped


def test_explicit_sizes_become_the_limit(elastic):
    elastic(start, WIDE, kv_cache_memory_bytes=40 * MiB)
    elastic(generate, prompts(4, 300))
    assert tenant("model").used_bytes == tenant("model").limit_bytes == 40 * MiB
    elastic(start, WIDE, num_gpu_blocks_override=64)
    assert tenant("model").limit_bytes == 64 * MiB


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_fixed_bytes_for_a_neighbour_and_waking_takes_them_back(
    elastic, fake, neighbour, level
):
    elastic(start, WIDE, enable_sleep_mode=True)
    elastic(generate, prompts(4, 400))
    awake = tenant("model").fixed_bytes
    elastic(llm_call, "sleep", level)
    asleep = tenant("model")
    assert (asleep.state, asleep.used_bytes) == ("sleeping", 0)
    assert asleep.fixed_bytes < 8 * MiB
    neighbour.generate(prompts(30, 1024), 1)
    assert fake[0].used() > 0.9 * CAPACITY
    elastic(llm_call, "wake_up")
    wait_until(lambda: tenant("model").state == "idle")
    assert (tenant("model").fixed_bytes, tenant("model").used_bytes) == (awake, SMALLEST)
    assert elastic(generate, prompts(1, 5) + prompts(2, 400))
    assert tenant("neighbour").cached_bytes > 7 * GiB


def test_a_wake_that_cannot_get_its_memory_says_why_and_can_be_tried_again(elastic, fake):
    elastic(start, (), {"KVCACHED_WAIT_TIMEOUT": "2"}, enable_sleep_mode=True)
    elastic(sleep_while_an_outsider_grows)
    fake[0].set_outsider(12 * GiB)
    with pytest.raises(kvcached.OutOfMemory, match=r"other processes and contexts use 12.3 GiB"):
        elastic(llm_call, "wake_up")
    assert fake[0].used() < 12 * GiB + CONTEXT + 8 * MiB
    assert tenant("model").fixed_bytes < 8 * MiB
    fake[0].set_outsider(0)
    elastic(llm_call, "wake_up")
    assert elastic(generate, prompts(2, 100))


def test_a_model_with_no_kv_cache_is_left_alone(elastic):
    assert elastic(start_an_encoder) == ([], CAPACITY, False)


def offload_while_trimmed(config):
    """Serves a batch twice. Gives the share of it that came back, and the transfers waited for."""
    gpu()
    from vllm import SamplingParams
    from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

    from tests.support.mocked_gpu.copy_engine import SlowCopyEngine

    copier = SlowCopyEngine(gpu().driver)
    with mock.patch.object(CPUOffloadingSpec, "create_worker", lambda *args: copier):
        start(config, kv_offloading_size=1, enforce_eager=True)
    engine, batch = running[0].llm_engine, prompts(6, range(100, 200))
    params = SamplingParams(max_tokens=3, ignore_eos=True, detokenize=False)
    for attempt in "12":
        for index, prompt in enumerate(batch):
            tokens = {"prompt_token_ids": [token % 512 for token in prompt]}
            engine.add_request(f"{attempt}-{index}", tokens, params)
        outputs = []
        while engine.has_unfinished_requests():
            outputs += [output for output in engine.step() if output.finished]
            kvcached.trim("model")
    restored = sum(output.num_cached_tokens for output in outputs)
    return restored / sum(map(len, batch)), copier.waited_for


@pytest.mark.parametrize("config", [WIDE, HYBRID | WIDE], ids=["full", "hybrid"])
def test_offloading_restores_a_reclaimed_prefix_and_no_transfer_names_a_hole(elastic, config):
    restored, waited_for = elastic(offload_while_trimmed, config)
    assert restored > 0.6
    assert waited_for


def claim_and_free_bytes_during_a_reload(layer_bytes):
    worker, seen = core().model_executor.driver_worker.worker, []

    def look(*args):
        seen.append((worker.kvcached_rank.member.row.fixed, CAPACITY - gpu().driver.used()))

    with (
        mock.patch("vllm.v1.worker.extensible_kv_cache.max_layer_reload_bytes") as largest,
        mock.patch.object(worker.model_runner, "reload_weights", look),
    ):
        largest.return_value = layer_bytes
        running[0].collective_rpc("reload_weights")
    return seen[0]


def test_a_weight_update_takes_its_room_from_a_neighbours_cache(elastic, fake, neighbour):
    elastic(start, enforce_eager=True)
    usual = tenant("model").fixed_bytes
    neighbour.generate(prompts(30, 1024), 1)
    assert CAPACITY - fake[0].used() < 3 * GiB
    claimed, free = elastic(claim_and_free_bytes_during_a_reload, GiB)
    assert claimed == usual + 3 * GiB
    assert free > 3 * GiB
    wait_until(lambda: tenant("model").fixed_bytes == usual)
