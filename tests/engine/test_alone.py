"""One simulated engine: vLLM's real loop and scheduler, and a cache whose bytes are checked."""

import random

import pytest

import kvcached
from kvcached.sizes import MiB
from tests.support.ledger import resident_bytes, tenant
from tests.support.simulated import WIDE, Shape, StepTime
from tests.support.simulated.load import check, prompts, serve, traffic
from tests.support.waiting import holds_for, wait_until

pytestmark = pytest.mark.engine

"""Half a MiB to a block, so that a fake GPU's 2 MiB granules hold a few each."""
MEMORY_CALLS = ("cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemUnmap", "cuMemRelease")
STOCK = {"ENABLE_KVCACHED": "0"}


def memory_calls(driver):
    return sum(driver.calls()[name] for name in MEMORY_CALLS)


def is_mapping(core):
    return core.worker.kvcached_rank.backing.busy


def usage(core):
    return core.scheduler.get_kv_cache_usage()


def reset_prefix_cache(core):
    return core.reset_prefix_cache()


def sleep(core):
    return core.pause_scheduler("keep")


def wake(core):
    core.resume_scheduler()


def test_resident_memory_rises_with_load_and_falls_after_release(start):
    engine = start("a", shape=WIDE)
    idle = resident_bytes(engine.pid)
    serve(engine, prompts(8, 1000))
    assert resident_bytes(engine.pid) - idle > 250 * MiB
    (after,) = kvcached.trim("a")
    assert after.used_bytes == 2 * WIDE.block_bytes
    assert resident_bytes(engine.pid) - idle < 30 * MiB


@pytest.mark.parametrize("windows", [(None, None), (None, 64, 64)], ids=["full", "hybrid"])
def test_prefix_hits_equal_stock_with_the_same_memory(start, windows):
    setup = {"shape": Shape(windows), "options": {"kv_cache_memory_bytes": 16 * MiB}}
    elastic, stock = start("a", wait=False, **setup), start("stock", env=STOCK, **setup)
    rng, stems = random.Random(1), prompts(40, range(200, 900))
    requests = [rng.choice(stems) + tail for tail in prompts(200, 40, seed=2)]
    hits = [[serve(engine, [p])[0].cached for p in requests] for engine in (elastic.ready(), stock)]
    assert hits[0] == hits[1]
    assert 0.2 < sum(hits[0]) / sum(map(len, requests)) < 0.8


def test_steady_load_makes_no_driver_calls_however_slow_they_are(start, driver):
    options = {"enable_prefix_caching": False}
    engine = start("a", driver=driver, shape=WIDE, options=options)
    serve(engine, prompts(24, 200), max_tokens=64)
    with traffic(engine, 8, 200, max_tokens=32) as results:
        wait_until(lambda: len(results) > 16 and not engine.call(is_mapping))
        driver.set_latency("A100", scale=10)
        before = memory_calls(driver)
        wait_until(lambda: len(results) > 150)
        assert memory_calls(driver) == before


def wait_for_memory_for_ever():
    from kvcached.engine import governor

    governor.PATIENCE = 3600


def test_a_cache_that_fills_the_device_is_evicted_without_waiting(start, driver):
    engine = start("a", driver=driver, shape=WIDE, prepare=wait_for_memory_for_ever)
    driver.set_outsider(driver.capacity // 3)
    for prompt in prompts(16, 2000):
        serve(engine, [prompt], max_tokens=1)
    assert 0 < tenant("a").cached_bytes < 16 * 2000 * WIDE.token_bytes / 2


def test_trimming_an_engine_with_nothing_to_give_returns(start):
    start("a")
    before = tenant("a").used_bytes
    assert [kvcached.trim("a")[0].used_bytes for _ in range(2)] == [before] * 2


def test_only_the_mapper_thread_creates_maps_and_unmaps(start, driver):
    engine = start("a", driver=driver, shape=WIDE)
    serve(engine, prompts(8, 300))
    kvcached.trim("a")
    for name in MEMORY_CALLS:
        assert driver.calling_threads(name) == {"kvcached-mapper"}


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_slow_mapping_preempts_nobody_and_evicts_nothing(start, driver, async_scheduling):
    engine = start("a", driver=driver, shape=WIDE, options={"async_scheduling": async_scheduling})
    (cached,) = prompts(1, 64, seed=9)
    serve(engine, [cached])
    driver.set_latency({"cuMemCreate": 0.05})
    results = serve(engine, prompts(6, range(10, 40)), max_tokens=160)
    assert [result.preemptions for result in results] == [0] * 6
    assert serve(engine, [[*cached, 1]])[0].cached == 64


def test_a_mapping_that_hangs_fails_the_large_request_and_lets_small_ones_by(start, driver):
    engine = start("a", driver=driver, shape=WIDE, wait_timeout=2)
    driver.set_latency({"cuMemCreate": 600})
    large, small = prompts(1, 1000) + prompts(1, 20)
    results = engine.generate([large, small], 4)
    assert "could not get in 2 s" in results[0].error
    check(engine, small, results[1], 4)


@pytest.mark.parametrize("name", ["cuMemCreate", "cuMemSetAccess", "cuMemsetD8Async"])
def test_a_failed_driver_call_is_back_pressure(start, driver, name):
    engine = start("a", driver=driver, shape=WIDE)
    driver.fail_call(3, name=name)
    serve(engine, prompts(4, 400))
    assert not driver.fault_pending
    (after,) = kvcached.trim("a")
    assert driver.used() == after.used_bytes == 4 * MiB


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize(
    ("windows", "layout"),
    [((None, None), "LBNHC"), ((48, None, 48, 48, None), "LBHNC"), ((32, None), "BLNHC")],
)
def test_limits_that_change_at_random_take_effect_and_change_no_token(
    start, driver, async_scheduling, windows, layout
):
    """The fake driver also objects if a chunk is unmapped while a queued step names it."""
    engine = start(
        "a",
        driver=driver,
        # Blocks that do not divide a granule.
        shape=Shape(windows, kv_heads=9, head_size=96),
        step_time=StepTime(0.004),
        options={"async_scheduling": async_scheduling, "max_num_batched_tokens": 256},
        env={"VLLM_KV_CACHE_LAYOUT": layout},
    )
    rng = random.Random(0)
    with traffic(engine, 12, range(20, 300), max_tokens=24) as results:
        for turn in range(6):
            limit = rng.randrange(20, 40) * MiB if turn % 2 else 200 * MiB
            (after,) = kvcached.set_limit("a", limit)
            assert after.used_bytes <= limit == after.limit_bytes
            served = len(results)
            wait_until(lambda served=served: len(results) > served + 15)
    assert driver.calls()["cuMemUnmap"] > 0
    assert kvcached.set_limit("a", "12M")[0].used_bytes <= 12 * MiB


def test_a_limit_holds_from_the_first_allocation(start, driver):
    engine = start("a", driver=driver, shape=WIDE, limit="32M")
    with traffic(engine, 16, 200):
        holds_for(lambda: driver.used() <= 32 * MiB, 1)
        wait_until(lambda: driver.used() == 32 * MiB)


def test_a_request_that_can_never_fit_says_why_and_holds_up_nobody(start):
    engine = start("a", limit="1M")
    large, small = prompts(1, 2000) + prompts(1, 100)
    results = engine.generate([large, small], 4)
    assert "2000 tokens need 2.0 MiB" in results[0].error
    assert "at most 1.0 MiB" in results[0].error
    check(engine, small, results[1], 4)
    # So does one that outgrows the limit as it generates.
    assert "at most 1.0 MiB" in engine.generate([small], 2000)[0].error
    kvcached.set_limit("a", None)
    serve(engine, [large])


def defer_frees(core):
    """As vLLM does with an offloading connector."""
    core.scheduler.defer_block_free = True


def preempted(core):
    return sum(request.num_preemptions > 0 for request in core.scheduler.requests.values())


def test_a_lower_limit_preempts_only_what_it_must_where_blocks_are_freed_late(start):
    engine = start("a", step_time=StepTime(0.05))
    engine.call(defer_frees)
    engine.submit(prompts(10, 800), 1000)
    wait_until(lambda: tenant("a").live_bytes >= 500 * Shape().block_bytes)
    kvcached.set_limit("a", 440 * Shape().block_bytes)
    assert 1 <= engine.call(preempted) <= 6


def test_usage_is_the_live_share_of_the_limit_whatever_is_backed(start):
    engine = start("a", limit=101 * Shape().block_bytes, step_time=StepTime(0.2))
    (running,) = engine.submit(prompts(1, 16 * 19 + 1), 15)
    wait_until(lambda: engine.call(usage) == 0.2)
    running.result()
    assert engine.call(usage) == 0


def test_reset_prefix_cache_empties_the_cache(start):
    engine, batch = start("a"), prompts(4, 100)
    serve(engine, batch)
    assert all(result.cached == 96 for result in serve(engine, batch))
    assert engine.call(reset_prefix_cache)
    wait_until(lambda: tenant("a").cached_bytes == 0)
    assert all(result.cached == 0 for result in serve(engine, batch))


def test_a_pause_gives_up_the_cache_and_kept_requests_finish_after_it(start):
    engine, batch = start("a", step_time=StepTime(0.005)), prompts(4, 300)
    running = engine.submit(batch, 300)
    wait_until(lambda: tenant("a").live_bytes > MiB)
    engine.call(sleep)
    wait_until(lambda: tenant("a").used_bytes == 2 * Shape().block_bytes)
    engine.call(wake)
    for prompt, future in zip(batch, running, strict=True):
        check(engine, prompt, future.result(60), 300)


def test_an_idle_engine_gives_up_its_cache_unasked(start):
    engine, batch = start("a", idle_release=1), prompts(8, 500)
    assert [result.cached for result in serve(engine, batch * 2)[8:]] == [496] * 8
    wait_until(lambda: tenant("a").used_bytes == 2 * Shape().block_bytes)
    assert all(result.cached == 0 for result in serve(engine, batch))


def test_max_cached_tokens_keeps_only_the_hottest(start):
    engine, batch = start("a", max_cached_tokens=700), prompts(4, 321)
    for prompt in batch:
        serve(engine, [prompt])
    assert [serve(engine, [batch[i]])[0].cached for i in (3, 2, 0)] == [320, 320, 0]
