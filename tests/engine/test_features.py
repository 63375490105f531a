"""vLLM's features on real in-process engines: on a GPU if there is one, else on the CPU platform.

The functions that are not tests run in the engines' processes.
"""

import random
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import msgspec
import numpy as np
import pytest
import zmq

import kvcached
from tests.support import feature_models as models
from tests.support import inline_engine as engine
from tests.support.ledger import tenant
from tests.support.shared_process import Pair
from tests.support.tiny_models import tiny_model
from tests.support.waiting import wait_until

pytestmark = pytest.mark.engine

BLOCK = 16
OPTIONS = {
    "max_model_len": 512,
    "max_num_batched_tokens": 128,
    "block_size": BLOCK,
    "dtype": "float32",
}
NO_TOKENIZER = {"skip_tokenizer_init": True}
# With several requests in a step, or with a prefix hit, a 16-bit kernel rounds differently.
GPU_OPTIONS = {
    "dtype": "bfloat16",
    "max_num_seqs": 1,
    "enforce_eager": True,
    "gpu_memory_utilization": 0.2,
}


class Engines(Pair):
    def __init__(self, config, tmp_path_factory):
        probe = [sys.executable, "-c", "from kvcached.memory.device import *; cuda_device(0)"]
        self.on_gpu = subprocess.run(probe, capture_output=True).returncode == 0
        env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} if self.on_gpu else engine.INLINE_CPU
        super().__init__(config, tmp_path_factory, env)
        self.options = OPTIONS | (GPU_OPTIONS if self.on_gpu else {})

    def start(self, model, **options):
        self.both(engine.start, model, **self.options | options)

    def prompts(self, count=8, longest=200):
        """On the CPU they share prefixes."""
        rng = random.Random(0)
        stems = [rng.choices(range(256), k=80) for _ in range(count if self.on_gpu else 2)]
        return [
            stems[i % len(stems)] + rng.choices(range(256), k=rng.randrange(longest // 2, longest))
            for i in range(count)
        ]

    def check(self, run, *args, tight_blocks, equal=lambda outputs: outputs):
        """`run` gives what it gives on stock: as its blocks move, and within a tight limit."""
        (_, expected), (moved, found) = self.both(run_with_moves, run, *args)
        assert found == equal(expected)
        assert moved > 0
        if self.on_gpu:
            kvcached.trim("model")
        limit = self.limit(tight_blocks)
        assert self.elastic(run, *args) == equal(expected)
        assert tenant("model").used_bytes <= limit
        return expected

    def limit(self, blocks):
        size = self.elastic(bytes_for, blocks)
        assert kvcached.set_limit("model", size)[0].used_bytes <= size
        return size


@pytest.fixture(scope="module")
def pair(pytestconfig, tmp_path_factory):
    return Engines(pytestconfig, tmp_path_factory)


@pytest.fixture
def engines(pair, monkeypatch):
    monkeypatch.setenv("KVCACHED_DIR", pair.ledger)
    yield pair
    pair.both(engine.stop)


def scheduler():
    return engine.llm().llm_engine.engine_core.engine_core.scheduler


def pool():
    return scheduler().kv_cache_manager.block_pool


def bytes_for(blocks):
    (geometry,) = engine.llm().collective_rpc(lambda worker: worker.kvcached_rank.backing.geometry)
    return geometry.bytes_for(blocks)


@contextmanager
def counting_moves():
    """Yields the ids that shrinking has moved: of blocks in use, and of cached ones."""
    blocks, shrink, moved = pool(), pool().shrink, {"live": [], "cached": []}

    def counted(size):
        moves = shrink(size)
        for source, target in moves:
            moved["live" if blocks.blocks[target].ref_cnt else "cached"].append(source)
        return moves

    with mock.patch.object(blocks, "shrink", counted):
        yield moved


def run_with_moves(run, *args):
    """Returns how many blocks moved while requests were using them, and the result of `run`.

    Ballast takes every blank block, so that the cache has to grow and requests get high ids. Then
    it goes, and a trim brings those requests down.
    """
    if not hasattr(scheduler(), "kvcached"):
        return 0, run(*args)
    llm_engine, blocks, ballast = engine.llm().llm_engine, pool(), []
    # The bell's thread tends to memory whenever no call is inside the engine.
    inside, step = scheduler().kvcached.link._entered, llm_engine.step

    def churn():
        while True:
            with inside:
                size = blocks.num_gpu_blocks
                ballast.extend(blocks.get_new_blocks(blocks.blank))
            yield
            while not any(block.ref_cnt for block in blocks.blocks[size:]):
                yield
            drop_ballast()
            kvcached.trim("model")
            yield from [None] * 8

    def drop_ballast():
        with inside:
            blocks.free_blocks(ballast)
            ballast.clear()

    script = churn()

    def churn_and_step():
        next(script)
        return step()

    with mock.patch.object(llm_engine, "step", churn_and_step), counting_moves() as moved:
        result = run(*args)
    drop_ballast()
    return len(moved["live"]), result


def generate(prompts, **options):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, detokenize=False)
    prompts = [p if isinstance(p, dict) else {"prompt_token_ids": p} for p in prompts]
    results = engine.llm().generate(prompts, greedy, use_tqdm=False, **options)
    return [tuple(result.outputs[0].token_ids) for result in results]


def embed(prompts):
    results = engine.llm().embed([{"prompt_token_ids": p} for p in prompts], use_tqdm=False)
    return [result.outputs.embedding for result in results]


def close_to(embeddings):
    return [pytest.approx(embedding, abs=1e-4) for embedding in embeddings]


def generate_with_adapters(prompts, adapters):
    from vllm.lora.request import LoRARequest

    choices = [None, *(LoRARequest(a.name, i, str(a)) for i, a in enumerate(adapters, 1))]
    return generate(
        [prompt for prompt in prompts for _ in choices], lora_request=choices * len(prompts)
    )


def test_lora_adapters(engines, tmp_path):
    model = engines.stock(tiny_model, "llama", tmp_path)
    adapters = [engines.stock(models.lora, model, seed) for seed in (1, 2)]
    lora = {"enable_lora": True, "max_loras": 2, "max_lora_rank": models.LORA_RANK}
    engines.start(model, **NO_TOKENIZER, **lora)
    outputs = engines.check(generate_with_adapters, engines.prompts(3), adapters, tight_blocks=40)
    assert len(set(outputs)) == 9


def describe_images(prompts):
    """Each prompt with each of two images."""
    from PIL import Image

    mark = engine.llm().model_config.hf_config.image_token_id
    pixels = np.random.default_rng(0).bytes(2 * 64 * 64 * 3)
    images = map(Image.fromarray, np.frombuffer(pixels, np.uint8).reshape(2, 64, 64, 3))
    return generate(
        {"prompt_token_ids": [*p[:8], mark, *p[8:]], "multi_modal_data": {"image": image}}
        for image in images
        for p in prompts
    )


def test_a_multimodal_model(engines, tmp_path):
    engines.start(engines.stock(models.idefics3, tmp_path), limit_mm_per_prompt={"image": 1})
    outputs = engines.check(describe_images, engines.prompts(4), tight_blocks=40)
    assert len(set(outputs)) == 8


def test_a_decoder_that_pools(engines, tmp_path):
    model = engines.stock(models.with_tokenizer, engines.stock(tiny_model, "llama", tmp_path))
    engines.start(model, runner="pooling", convert="embed")
    prompts = engines.prompts(longest=400)
    outputs = engines.check(embed, prompts, tight_blocks=40, equal=close_to)
    assert outputs[1:] != close_to(outputs[:-1])


def test_an_encoder_that_pools_runs_without_kvcached(engines, tmp_path):
    model = engines.stock(models.bert, tmp_path)
    engines.start(model, max_num_batched_tokens=512)
    expected, found = engines.both(embed, engines.prompts())
    assert found == close_to(expected)
    assert tenant("model") is None


def transcribe(count):
    start = engine.llm().model_config.hf_config.decoder_start_token_id
    return generate(models.whisper_prompt(start, seed) for seed in range(count))


def test_cross_attention(engines, tmp_path):
    model = engines.stock(models.whisper, tmp_path)
    engines.start(model, max_model_len=128, max_num_batched_tokens=512)
    assert len(set(engines.check(transcribe, 8, tight_blocks=24))) == 8


def cache_managers():
    managers = scheduler().kv_cache_manager.coordinator.single_type_managers
    return {type(manager).__name__ for manager in managers}


def test_chunked_local_attention(engines, tmp_path):
    engines.start(
        engines.stock(models.llama4, tmp_path),
        **NO_TOKENIZER,
        disable_hybrid_kv_cache_manager=False,
    )
    assert "ChunkedLocalAttentionManager" in engines.elastic(cache_managers)
    assert len(set(engines.check(generate, engines.prompts(), tight_blocks=100))) == 8


def counted_tokens():
    return scheduler().tokens, *engine.llm().collective_rpc(lambda worker: worker.tokens)


def test_a_users_own_scheduler_and_worker(engines, tmp_path):
    engines.start(
        engines.stock(tiny_model, "llama", tmp_path),
        **NO_TOKENIZER,
        scheduler_cls="tests.support.user_classes.CountingScheduler",
        worker_cls="tests.support.user_classes.CountingWorker",
    )
    engines.check(generate, engines.prompts(), tight_blocks=40)
    scheduled, executed = engines.elastic(counted_tokens)
    assert scheduled == executed > 0


def generate_last_first(prompts):
    return generate(prompts, priority=list(range(len(prompts), 0, -1)))


def test_priority_scheduling(engines, tmp_path):
    model = engines.stock(tiny_model, "llama", tmp_path)
    engines.start(model, **NO_TOKENIZER, scheduling_policy="priority")
    assert len(set(engines.check(generate_last_first, engines.prompts(), tight_blocks=40))) == 8


def run_until_decoding(priority, prompt):
    from vllm import SamplingParams

    llm_engine = engine.llm().llm_engine
    params = SamplingParams(max_tokens=100, ignore_eos=True, detokenize=False)
    llm_engine.add_request(str(priority), {"prompt_token_ids": prompt}, params, priority=priority)
    while not any(output.request_id == str(priority) for output in llm_engine.step()):
        pass


def running_priorities():
    return [request.priority for request in scheduler().running]


def test_reclaim_preempts_the_least_urgent_request(engines, tmp_path):
    options = {"scheduling_policy": "priority", "max_num_seqs": 2, "max_model_len": 1024}
    model = engines.stock(models.wide_llama, tmp_path)
    engines.elastic(engine.start, model, **engines.options | NO_TOKENIZER | options)
    for priority in (9, 1):
        engines.elastic(run_until_decoding, priority, [priority] * 40 * BLOCK)
    assert engines.elastic(running_priorities) == [9, 1]
    engines.limit(64)
    assert engines.elastic(running_priorities) == [1]


class Subscriber:
    """Follows an engine's KV cache events, as a router would."""

    def __init__(self, socket):
        self._socket, self._known = socket, Counter()

    def known(self):
        while self._socket.poll(0):
            for event in msgspec.msgpack.decode(self._socket.recv_multipart()[-1])[1]:
                if event["type"] == "BlockStored":
                    self._known.update(event["block_hashes"])
                elif event["type"] == "BlockRemoved":
                    assert all(self._known[each] > 0 for each in event["block_hashes"])
                    self._known.subtract(event["block_hashes"])
                else:
                    assert event["type"] == "AllBlocksCleared"
                    self._known.clear()
        return +self._known


def cached_hashes():
    from vllm.v1.core.kv_cache_utils import get_block_hash, maybe_convert_block_hash

    hashes = (block.block_hash for block in pool().blocks if block.block_hash)
    return Counter(maybe_convert_block_hash(get_block_hash(each)) for each in hashes)


def cached_blocks_moved_by_limit(blocks):
    with counting_moves() as moved:
        kvcached.set_limit("model", bytes_for(blocks))
    return len(moved["cached"])


def reset_and_store():
    return engine.llm().reset_prefix_cache() and generate([[9] * BLOCK])


def test_kv_cache_events_tell_of_reclaimed_blocks_and_not_of_moved_ones(engines, tmp_path):
    endpoint = f"ipc://{tmp_path}/events"
    events = {"enable_kv_cache_events": True, "endpoint": endpoint}
    model, call = engines.stock(models.wide_llama, tmp_path), engines.elastic
    call(engine.start, model, **engines.options, **NO_TOKENIZER, kv_events_config=events)
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        socket.connect(endpoint)
        subscriber = Subscriber(socket)
        # Events are lost until the subscription has arrived, so begin again until they come.
        wait_until(lambda: call(reset_and_store) and socket.poll(200))
        call(reset_and_store)

        def in_step():
            hashes = call(cached_hashes)
            wait_until(lambda: subscriber.known() == hashes)
            return hashes

        prompts = [[token] * 20 * BLOCK for token in range(6)]
        call(generate, prompts)
        before = in_step()
        # The engine is idle from here on, so no step carries the events out.
        assert call(cached_blocks_moved_by_limit, 64) > 0
        after = in_step()
        assert Counter() < after < before
        (again,) = call(engine.generate, prompts[-1:], max_tokens=1, detokenize=False)
        assert again["cached"] > 0
        kvcached.trim("model")
        assert not in_step()
