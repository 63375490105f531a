"""Simulated engines, each in its own process, that share one budget or one fake GPU."""

import os
import shutil
import signal
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import kvcached
from kvcached.sizes import MiB
from tests.support.ledger import tenant, watching
from tests.support.simulated import WIDE, Shape, StepTime
from tests.support.simulated.load import check, prompts, serve, traffic
from tests.support.waiting import holds_for, stop, wait_until

pytestmark = pytest.mark.engine

BUDGET = 16 * MiB
"""1,024 blocks, or 16,384 tokens."""
SMALLEST = 2 * Shape().block_bytes
SLOW = StepTime(0.01)


@pytest.fixture
def pair(start):
    def pair(a=(), b=(), **both):
        both = {"budget": BUDGET} | both
        first = start("a", wait=False, **both | dict(a))
        second = start("b", **both | dict(b))
        return first.ready(), second

    return pair


def exit_at_once(core):
    os._exit(0)


def linger_briefly():
    from kvcached.engine import wishes

    wishes.LINGER = 3.0


def load_slowly_and_measure_seldom():
    from kvcached.engine import rank
    from tests.support.simulated.worker import SimulatedWorker

    def load_model(self, load=SimulatedWorker.load_model):
        load(self)
        wait_until(lambda: self.kvcached_rank.member.row.outsiders)

    SimulatedWorker.load_model = load_model
    rank._MEASURE_EVERY = 60


def steps_scheduled(core):
    return core.scheduler.current_step


def mean_used(names, seconds):
    samples, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        samples.append([tenant(name).used_bytes for name in names])
        time.sleep(0.02)
    return [statistics.mean(column) for column in zip(*samples, strict=True)]


def test_each_engine_in_turn_gets_nearly_the_whole_budget(pair, ledger):
    a, b = pair()
    for engine, name in ((a, "a"), (b, "b"), (a, "a")):
        with watching(ledger) as peaks:
            serve(engine, prompts(40, 600, seed=time.monotonic_ns()), max_tokens=16)
        assert peaks[name] >= 0.95 * BUDGET
        assert peaks.total <= BUDGET


def test_a_light_engine_keeps_room_for_its_next_request_for_a_while(pair):
    light, heavy = pair({"prepare": linger_briefly}, step_time=SLOW)
    with traffic(heavy, 96, range(200, 400)):
        wait_until(lambda: tenant("b").used_bytes > 0.95 * BUDGET)
        serve(light, prompts(1, 600))
        holds_for(lambda: tenant("a").used_bytes >= 600 * Shape().token_bytes, 1)
        wait_until(lambda: tenant("a").used_bytes == SMALLEST)


def record_steps(core):
    schedule, core.step_sizes = core.scheduler.schedule, []

    def recorded(*args):
        output = schedule(*args)
        core.step_sizes.append(output.total_num_scheduled_tokens)
        return output

    core.scheduler.schedule = recorded


def step_sizes(core):
    sizes, core.step_sizes = core.step_sizes, []
    return sizes


def test_an_engine_evens_its_steps_only_while_it_is_saturated_beside_a_neighbour(start):
    options = {"max_num_batched_tokens": 8192, "max_model_len": 8192}
    heavy = start("a", budget=BUDGET, options=options)
    heavy.call(record_steps)

    def longest_step_of_the_last_wave(seed):
        # Each wave fills the budget, and all its requests finish together.
        serve(heavy, prompts(21, 2000, seed=seed), 250)
        sizes = heavy.call(step_sizes)
        return max(sizes[len(sizes) // 2 :])

    assert longest_step_of_the_last_wave(0) > 4000
    start("b")
    assert longest_step_of_the_last_wave(1) < 1100
    serve(heavy, prompts(1, 8000, seed=2), 1)
    assert max(heavy.call(step_sizes)) == 8000


def test_a_quiet_engine_with_scattered_cache_gives_up_everything(pair):
    a, b = pair(b={"options": {"max_model_len": 16384}})
    with traffic(a, 96, range(10, 300)) as results:
        wait_until(lambda: len(results) > 300)
    serve(b, prompts(1, 16384 - 4 * 16))
    assert tenant("a").used_bytes == SMALLEST


def test_giving_up_memory_costs_only_the_coldest_cache(pair):
    a, b = pair(b={"options": {"max_model_len": 8192}})
    batch = prompts(30, 513)
    for prompt in batch:
        serve(a, [prompt], 1)
    # Hit again, the first prompts are the hottest, and lie in the lowest chunks no longer alone.
    order = batch[1::2] + batch[::2]
    for prompt in order:
        serve(a, [prompt], 1)
    serve(b, prompts(1, 6000))
    kvcached.set_limit("a", tenant("a").used_bytes)
    after = tenant("a")
    assert after.used_bytes >= 0.8 * (BUDGET - tenant("b").used_bytes)
    assert after.cached_bytes >= 0.9 * after.used_bytes
    kept = after.cached_bytes // (32 * Shape().block_bytes)
    assert kept >= 12
    assert [serve(a, [p], 1)[0].cached for p in order[-kept + 1 :]] == [512] * (kept - 1)


def test_the_coldest_cache_on_the_device_goes_first(pair, start):
    a, b = pair()
    c = start("c", budget=BUDGET, options={"max_model_len": 8192})
    serve(b, prompts(12, 513), 1)
    cold = time.monotonic()
    # Hotter by more than the margin that keeps memory from going to and fro.
    while time.monotonic() < cold + 3:
        serve(a, prompts(12, 513), 1)
    serve(c, prompts(1, 6000))
    assert [result.cached for result in serve(a, prompts(12, 513), 1)] == [512] * 12
    assert tenant("b").used_bytes < 5 * MiB


def test_two_busy_engines_do_not_pass_memory_to_and_fro(pair, driver):
    a, b = pair(driver=driver, shape=WIDE, step_time=SLOW, budget="300M")
    with traffic(a, 2, 200, 8) as results, traffic(b, 2, 200, 8, seed=1):
        wait_until(lambda: len(results) > 100)
        unmapped = driver.calls()["cuMemUnmap"]
        wait_until(lambda: len(results) > 200)
        assert driver.calls()["cuMemUnmap"] == unmapped


@pytest.mark.parametrize(("first", "second"), [(1, 1), (3, 1), (1, 3)])
def test_saturated_engines_settle_at_their_weights(pair, first, second):
    a, b = pair({"weight": first}, {"weight": second}, step_time=SLOW)
    shares = [BUDGET * weight / (first + second) for weight in (first, second)]
    with traffic(a, 100, 300):
        wait_until(lambda: tenant("a").used_bytes > 0.95 * BUDGET)
        with traffic(b, 100, 300, seed=1):
            wait_until(lambda: tenant("b").used_bytes > 0.9 * shares[1])
            assert mean_used("ab", 1.5) == pytest.approx(shares, rel=0.1)


def test_long_requests_are_preempted_for_a_neighbour_and_still_finish_right(pair):
    a, b = pair(step_time=SLOW)
    batch = prompts(12, 1200)
    running = a.submit(batch, 400)
    wait_until(lambda: tenant("a").live_bytes > 0.85 * BUDGET)
    (result,) = serve(b, prompts(1, 4000))
    results = [future.result(60) for future in running]
    assert result.finished_at < min(each.finished_at for each in results)
    assert any(each.preemptions for each in results)
    for prompt, each in zip(batch, results, strict=True):
        check(a, prompt, each, 400)


def test_requests_larger_than_a_share_take_turns(pair):
    a, b = pair(options={"max_model_len": 16384})
    batch = prompts(3, 12_000)
    futures = [(engine, engine.submit(batch, 8)) for engine in (a, b)]
    for engine, running in futures:
        for prompt, future in zip(batch, running, strict=True):
            check(engine, prompt, future.result(60), 8)


def test_a_large_request_gets_its_turn_beside_a_saturating_neighbour(pair):
    a, b = pair(b={"options": {"max_model_len": 16384}}, step_time=SLOW)
    with traffic(a, 100, 300):
        wait_until(lambda: tenant("a").used_bytes > 0.95 * BUDGET)
        serve(b, prompts(1, 14_000))


def test_an_unused_floor_is_lent_only_as_cache(pair, ledger):
    a, b = pair(b={"floor": "6M"}, step_time=SLOW)
    with traffic(a, 100, 300):
        wait_until(lambda: tenant("a").used_bytes > 9 * MiB)
        holds_for(lambda: tenant("a").live_bytes <= 10 * MiB, 1)
    # Nothing is lent until that demand has been gone for a while, so one short run may not do.
    for prompt in prompts(500, 500, seed=3):
        serve(a, [prompt], 1)
        if tenant("a").cached_bytes > 15 * MiB:
            break
    assert tenant("a").cached_bytes > 15 * MiB
    serve(b, prompts(10, 500))
    # Nor is cache within a floor taken away.
    serve(a, prompts(100, 300, seed=4))
    assert all(result.cached == 496 for result in serve(b, prompts(10, 500)))


def test_floors_that_cannot_fit_are_refused(start):
    start("a", budget=BUDGET, floor="10M")
    with pytest.raises(kvcached.SettingError, match=r"b 10.0 MiB, a 10.0 MiB.* 16.0 MiB"):
        start("b", floor="10M")
    start("b", floor="2M")
    with pytest.raises(kvcached.SettingError, match="do not fit"):
        kvcached.set_floor("b", "7M")
    assert kvcached.set_floor("b", "6M")[0].floor_bytes == 6 * MiB


def test_a_newcomer_with_a_smaller_budget_shrinks_everyone(start):
    a = start("a", budget=BUDGET)
    serve(a, prompts(40, 500))
    start("b", budget="4M")
    assert tenant("a").used_bytes + tenant("b").used_bytes <= 4 * MiB


def test_many_engines_fighting_over_a_small_budget_all_finish(start, driver):
    setup = {"driver": driver, "shape": Shape(kv_heads=8), "budget": "40M", "wait": False}
    driver.resize(4 << 30)
    engines = [start(name, **setup) for name in "abcd"]
    with ExitStack() as stack:
        served = [
            stack.enter_context(traffic(engine.ready(), 12, range(50, 2500), 16, seed))
            for seed, engine in enumerate(engines)
        ]
        wait_until(lambda: driver.used() > 40 * MiB or min(map(len, served)) > 30, timeout=90)
        assert driver.used() <= 40 * MiB


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL, exit_at_once])
def test_a_dead_engines_row_and_share_vanish(pair, ledger, how):
    a, b = pair(a={"floor": "12M"}, b={"options": {"max_model_len": 16384}})
    serve(a, prompts(20, 600))
    if callable(how):
        with pytest.raises(ChildProcessError):
            a.call(how)
    else:
        a.signal(how)
    wait_until(lambda: tenant("a") is None)
    wait_until(lambda: not b.generate(prompts(1, 16_000), 2)[0].error)
    assert len(list(ledger.iterdir())) == 2


def test_a_stopped_neighbour_is_named_and_blocks_only_what_needs_its_memory(pair):
    a, b = pair(b={"wait_timeout": 4, "options": {"max_model_len": 8192}})
    serve(b, prompts(4, 400))
    serve(a, prompts(22, 600))
    stop(a.pid)
    (large,) = b.submit(prompts(1, 8000), 4)
    serve(b, prompts(8, 200, seed=1))
    assert not large.done()
    assert f"a (pid {a.pid}, stopped) holds" in large.result(30).error
    assert tenant("a").state == "stopped"
    a.signal(signal.SIGCONT)
    serve(b, prompts(1, 8000))


def test_a_starved_engine_sleeps_on_its_doorbell(pair):
    a, b = pair(b={"options": {"max_model_len": 16384}})
    serve(a, prompts(26, 600))
    stop(a.pid)
    (waiting,) = b.submit(prompts(1, 12_000), 4)
    wait_until(lambda: tenant("b").state == "starved")
    before, began = b.call(steps_scheduled), time.monotonic()
    holds_for(lambda: not waiting.done(), 2)
    # Stock vLLM takes several hundred empty steps a second.
    assert b.call(steps_scheduled) - before < 20 * (time.monotonic() - began)
    a.signal(signal.SIGCONT)
    assert waiting.result(30).error is None


def corrupt(folder):
    for path in folder.glob("*.row"):
        with path.open("r+b") as file:
            file.write(os.urandom(100))


def truncate(folder):
    for path in folder.glob("*.row"):
        os.truncate(path, 0)


def delete(folder):
    shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.parametrize("damage", [corrupt, truncate, delete])
def test_a_damaged_ledger_is_rebuilt_and_the_budget_holds(pair, start, driver, ledger, damage):
    setup = {"driver": driver, "shape": WIDE, "budget": "100M"}
    driver.resize(4 << 30)
    a, b = pair(**setup)
    with traffic(a, 20, 200), traffic(b, 20, 200, seed=1):
        newcomer = start("c", wait=False, **setup)
        for _ in range(8):
            damage(Path(ledger))
            holds_for(lambda: driver.used() <= 100 * MiB, 0.3)
        serve(newcomer.ready(), prompts(2, 400))
        assert driver.used() <= 100 * MiB
    assert [each.ipc for each in kvcached.tenants()] == ["a", "b", "c"]


def test_cache_is_shed_when_an_outsider_eats_into_the_margin(start, driver):
    engine = start("a", driver=driver, shape=WIDE)
    serve(engine, prompts(24, 600))
    assert driver.used() > 400 * MiB
    driver.set_outsider(500 * MiB)
    fixed = tenant("a").fixed_bytes
    wait_until(lambda: driver.used() + fixed <= 0.95 * driver.capacity)
    assert tenant("a").cached_bytes > 100 * MiB


def test_memory_that_vanishes_between_claim_and_map_is_back_pressure(start, driver):
    engine = start("a", driver=driver, shape=WIDE)
    driver.set_latency({"cuMemCreate": 0.01})
    batch = prompts(20, 600)
    running = engine.submit(batch, 4)
    wait_until(lambda: driver.used() > 40 * MiB)
    driver.set_outsider(outsider := driver.capacity - driver.used())
    # However far the first batch has got, these cannot run once the engine has shed its cache.
    wait_until(lambda: driver.used() - outsider < 16 * MiB)
    batch += (late := prompts(2, 600, seed=1))
    running += engine.submit(late, 4)
    wait_until(lambda: tenant("a").state == "starved")
    driver.set_outsider(0)
    for prompt, future in zip(batch, running, strict=True):
        check(engine, prompt, future.result(60), 4)


def test_a_start_takes_a_neighbours_cache_for_its_weights(start, driver):
    a = start("a", driver=driver, shape=WIDE)
    serve(a, prompts(36, 600))
    assert driver.used() > 600 * MiB
    start("b", driver=driver, shape=Shape(weight_bytes=300 * MiB))
    claimed = sum(each.fixed_bytes + each.used_bytes for each in kvcached.tenants())
    assert driver.used() < claimed <= 0.95 * driver.capacity
    assert tenant("b").fixed_bytes > 300 * MiB
    serve(a, prompts(2, 600))


def test_a_start_that_cannot_fit_names_the_holders_and_costs_them_nothing(start, driver):
    a = start("a", driver=driver, shape=WIDE, floor="400M")
    serve(a, prompts(30, 600))
    before = driver.used()
    with pytest.raises(kvcached.OutOfMemory, match=r"for its weights.* a \(pid \d+\) holds"):
        start("b", driver=driver, shape=Shape(weight_bytes=300 * MiB), wait_timeout=1)
    assert driver.used() >= before
    assert tenant("b") is None


def test_a_start_does_not_take_its_own_weights_for_an_outsiders(start, driver):
    shape = Shape(weight_bytes=400 * MiB)
    start("a", driver=driver, shape=shape, prepare=load_slowly_and_measure_seldom)
    assert tenant("a").fixed_bytes == (400 + 256) * MiB


def test_a_small_model_starts_in_less_room_than_the_usual_allowance(start, driver):
    start("a", driver=driver, shape=Shape(weight_bytes=400 * MiB))
    serve(start("b", driver=driver, shape=Shape(weight_bytes=40 * MiB)), prompts(4, 200))
    assert tenant("b").fixed_bytes < 256 * MiB
