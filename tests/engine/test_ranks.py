"""Simulated engines with several ranks, each a process on a fake GPU of its own."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import kvcached
from kvcached.sizes import MiB
from tests.support.fake_driver import FakeDriver
from tests.support.ledger import squeezed, tenant
from tests.support.simulated import WIDE, Shape, StepTime
from tests.support.simulated.load import check, prompts, serve, traffic
from tests.support.waiting import wait_until

pytestmark = pytest.mark.engine

"""Half a MiB for each block of 16 tokens."""
SMALLEST = 4 * MiB


@pytest.fixture
def gpus(tmp_path):
    fake = FakeDriver(tmp_path, devices=2)
    yield fake
    assert fake.violations == 0


@pytest.fixture
def start_two(start, gpus):
    def start_two(name, split="tensor", devices=(0, 1), shape=WIDE, **keywords):
        options = {f"{split}_parallel_size": 2}
        return start(name, driver=gpus, devices=devices, shape=shape, options=options, **keywords)

    return start_two


@pytest.fixture
def ranks(gpus):
    """A tenant as it is on each GPU."""

    def ranks(name):
        found = {each.device: each for each in kvcached.tenants() if each.ipc == name}
        return [found.get(gpus.uuid(device)) for device in (0, 1)]

    return ranks


def held(core):
    return core.collective_rpc(lambda worker: worker.kvcached_rank.member.row.held)


def claim_fixed(core, size):
    """As a GPU worker does when it sleeps and wakes."""
    core.collective_rpc(lambda worker: worker.kvcached_rank.member.claim_fixed(size))


def join_late_on_one_rank():
    from kvcached.engine.cpu_worker import CpuWorker

    claim = CpuWorker._kvcached_claim_to_start

    def late(worker, size):
        time.sleep(worker.rank)
        claim(worker, size)

    CpuWorker._kvcached_claim_to_start = late


def test_engines_that_start_together_keep_their_commands_and_memory_apart(start_two, ranks, gpus):
    # With no names given, both want the model's.
    setup = {"wait": False, "budget": "200M"}
    engines = [start_two("", devices=order, **setup) for order in ((0, 1), (1, 0))]
    for engine in engines:
        engine.ready()
    one, other = ("simulated", "simulated-2")
    if psutil.Process(ranks(one)[0].pid).ppid() != engines[0].pid:
        one, other = other, one
    for name, engine in zip((one, other), engines, strict=True):
        assert [psutil.Process(rank.pid).ppid() for rank in ranks(name)] == [engine.pid] * 2
        serve(engine, prompts(4, 500))
    before = [rank.used_bytes for rank in ranks(other)]
    assert [rank.used_bytes <= 20 * MiB for rank in kvcached.set_limit(one, "20M")] == [True] * 2
    for rank, size in zip(ranks(other), before, strict=True):
        assert rank.used_bytes >= size > 20 * MiB
        assert rank.limit_bytes is None
    kvcached.set_limit(one, None)

    # Each request needs most of both GPUs, so the engines must agree on whose turn it is.
    batch = prompts(3, 4000)
    running = [(engine, engine.submit(batch, 8)) for engine in engines]
    for engine, futures in running:
        for prompt, future in zip(batch, futures, strict=True):
            check(engine, prompt, future.result(100), 8)
            assert max(gpus.used(0), gpus.used(1)) <= 200 * MiB


def test_of_two_engines_that_reach_for_each_others_gpu_one_goes_first(start_two, ranks):
    setup = {"shape": Shape(weight_bytes=600 * MiB), "prepare": join_late_on_one_rank}
    engines = {
        name: start_two(name, devices=order, wait=False, **setup)
        for name, order in (("a", (0, 1)), ("b", (1, 0)))
    }

    def running():
        return [name for name in engines if all(r and r.state == "idle" for r in ranks(name))]

    (first,) = wait_until(running, timeout=60)
    serve(winner := engines.pop(first).ready(), prompts(2, 100))
    winner.close()
    serve(engines.popitem()[1].ready(), prompts(2, 100))


@pytest.mark.extended
def test_two_engines_that_wake_together_take_turns(start_two):
    def wake_and_sleep(engine):
        for _ in range(4):
            engine.call(claim_fixed, 700 * MiB)
            engine.call(claim_fixed, 0)

    engines = [start_two("a", wait=False), start_two("b", devices=(1, 0))]
    for engine in engines:
        engine.ready().call(claim_fixed, 0)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(wake_and_sleep, engines))
    for engine in engines:
        serve(engine, prompts(2, 100))


def test_when_one_rank_is_refused_memory_or_dies_the_other_rolls_back(start_two, ranks, gpus):
    engine = start_two("a")
    gpus.set_outsider(gpus.capacity - gpus.used(1), device=1)
    batch = prompts(20, 600)
    running = engine.submit(batch, 4)
    wait_until(lambda: ranks("a")[0].state == "starved")
    wait_until(lambda: gpus.used(0) == SMALLEST and engine.call(held)[0] <= 24 * MiB)
    gpus.set_outsider(0, device=1)
    for prompt, future in zip(batch, running, strict=True):
        check(engine, prompt, future.result(60), 4)

    gpus.fail_call(1, name="cuMemCreate")
    serve(engine, prompts(12, 1000, seed=1))
    assert not gpus.fault_pending
    wait_until(lambda: gpus.used(0) == gpus.used(1))

    (doomed,) = engine.submit(prompts(1, 100), 3000)
    os.kill(ranks("a")[1].pid, signal.SIGKILL)
    with pytest.raises(ChildProcessError):
        doomed.result(60)
    wait_until(lambda: not kvcached.tenants() and gpus.used(0) == gpus.used(1) == 0)


@pytest.mark.extended
def test_a_rank_takes_no_more_from_its_neighbours_than_its_peer_can_get(start, start_two, gpus):
    small = start("small", driver=gpus, devices=(1,), shape=WIDE, budget="60M", wait=False)
    cached = start("cached", driver=gpus, devices=(0,), shape=WIDE, budget="300M", wait=False)
    engine = start_two("wide", step_time=StepTime(0.005))
    small.ready()
    with traffic(engine, 40, 300, 8) as results:
        wait_until(lambda: len(results) > 20)
        serve(cached.ready(), batch := prompts(12, 513), 1)
        count = len(results)
        wait_until(lambda: len(results) > count + 40)
        assert [result.cached for result in serve(cached, batch, 1)] == [512] * 12


def count_moves_in_flight(core):
    link, core.moves_in_flight = core.scheduler.kvcached.link, 0
    send = link.send

    def counting(usage, order=None):
        core.moves_in_flight += bool(getattr(order, "moves", None) and core.batch_queue)
        send(usage, order)

    link.send = counting


def test_unequal_stages_shrink_in_order_while_the_last_one_lags(start_two, ranks):
    shape = Shape((None, 64) * 3, kv_heads=8, head_size=128, stages=(0, 0, 0, 0, 1, 1))
    engine = start_two("a", "pipeline", shape=shape, step_time=StepTime(0.002, lag=0.004))
    engine.call(count_moves_in_flight)
    with traffic(engine, 12, range(20, 400), 24), squeezed("a", ["200M", "40M"]):
        wait_until(lambda: engine.call(getattr, "moves_in_flight") >= 5, timeout=120)
    kvcached.set_limit("a", "60M")
    serve(engine, prompts(40, 400, seed=2))
    first, last = ranks("a")
    assert last.used_bytes < first.used_bytes <= 60 * MiB


def as_mixture_of_experts():
    from vllm.config import ModelConfig

    ModelConfig.is_moe = True


def start_wave(core):
    core.engines_running = True


def wave(core):
    return None if core.engines_running else core.current_wave


def test_ranks_in_lock_step_neither_stall_each_other_nor_start_waves(start, gpus):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        env = {"VLLM_DP_SIZE": "2", "VLLM_DP_MASTER_PORT": str(probe.getsockname()[1])}
    setup = {"driver": gpus, "shape": WIDE, "prepare": as_mixture_of_experts, "wait": False}
    engines = [
        start(f"rank{n}", env=env | {"VLLM_DP_RANK": str(n)}, devices=(n,), **setup) for n in (0, 1)
    ]
    free, starved = [engine.ready() for engine in engines]
    gpus.set_outsider(gpus.capacity - gpus.used(1), device=1)
    free.call(start_wave)
    (waiting,) = starved.submit(large := prompts(1, 2000), 4)
    wait_until(lambda: tenant("rank1").state == "starved")

    # A starved rank that slept between steps would hold this up until the other request fails.
    serve(free, prompts(4, 100), 1000)
    # With no requests of its own, a rank runs only dummy batches.
    assert tenant("rank0").used_bytes > kvcached.trim("rank0")[0].used_bytes == SMALLEST
    assert not waiting.done()
    gpus.set_outsider(0, device=1)
    check(starved, large[0], waiting.result(60), 4)

    wait_until(lambda: [engine.call(wave) for engine in engines] == [1, 1])
    assert kvcached.trim("rank1")[0].used_bytes == SMALLEST
    assert [engine.call(wave) for engine in engines] == [1, 1]
