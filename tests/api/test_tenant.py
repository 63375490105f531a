import doctest
import gc
import importlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvcached
from kvcached.sizes import MiB
from tests.support.ledger import tenant
from tests.support.simulated import SimulatedEngine
from tests.support.simulated.load import prompts, serve
from tests.support.waiting import holds_for, wait_until


@pytest.fixture
def budget(monkeypatch):
    monkeypatch.setenv("KVCACHED_BUDGET", "16MiB")


def filled(owner, size):
    buffer = owner.buffer("1GiB")
    buffer.commit(0, size)
    return buffer


def every_use(owner, buffer, pool, ids):
    return [
        lambda: owner.buffer(1),
        lambda: owner.block_pool(1, 1),
        lambda: owner.hold(1).__enter__(),
        lambda: buffer.commit(0, 1),
        lambda: buffer.release(0, 1),
        buffer.__dlpack__,
        lambda: pool.alloc(1),
        lambda: pool.free(ids),
        lambda: pool.segment(0),
    ]


@pytest.mark.parametrize(
    "module",
    [
        "api.tenant",
        "api.owner",
        "api.buffer",
        "api.block_pool",
        "api.frameworks",
        "sharing.control",
    ],
)
def test_the_examples_in_docstrings_run(make, module):
    module = importlib.import_module(f"kvcached.{module}")
    result = doctest.testmod(module, optionflags=doctest.ELLIPSIS)
    assert result.attempted and not result.failed


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"device": "tpu"}, "use cpu, cuda or cuda:N"),
        ({"limit": "-1G"}, "limit='-1G' is not valid"),
        ({"name": "two words"}, "name='two words' is not valid"),
        ({"floor": "2M", "limit": "1M"}, "below its floor"),
    ],
)
def test_bad_arguments_are_named(make, options, complaint):
    with pytest.raises(kvcached.SettingError, match=complaint):
        make(**options)
    assert kvcached.tenants() == []


def test_nothing_can_be_used_after_close_or_after_fork(make):
    owner = make()
    pool = owner.block_pool(10, 4096)
    uses = every_use(owner, filled(owner, MiB), pool, pool.alloc(2))

    def all_raise(complaint):
        for use in uses:
            with pytest.raises(kvcached.Misuse, match=complaint):
                use()
        owner.close()

    if (child := os.fork()) == 0:
        try:
            all_raise("belongs to the parent process")
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert tenant("a").pid == os.getpid()
    owner.close()
    all_raise("is closed")
    assert (kvcached.tenants(), owner.used_bytes) == ([], 0)


def test_a_tenant_that_is_forgotten_leaves_once_its_memory_is(make):
    buffer = filled(kvcached.Tenant("a", "cpu"), MiB)
    gc.collect()
    holds_for(lambda: tenant("a"), 0.1)
    del buffer
    gc.collect()
    wait_until(lambda: tenant("a") is None)


def test_out_of_memory_says_who_holds_it_and_a_wait_ends_when_they_let_go(make, budget):
    hog, wanted = filled(make("hog"), "12MiB"), make("b").buffer("8MiB")
    with pytest.raises(kvcached.OutOfMemory, match=r"hog \(pid \d+\) holds .* 12.0 MiB of KV"):
        wanted.commit(0, "8MiB", timeout=0)
    waiter = threading.Thread(target=wanted.commit, args=(0, "8MiB"))
    waiter.start()
    wait_until(lambda: tenant("b").state == "starved")
    hog.release(0, "4MiB")
    waiter.join()
    wait_until(lambda: tenant("b").used_bytes == 8 * MiB)


def test_a_callback_is_asked_for_what_a_neighbour_needs(make, budget):
    cache, asked = make("cache"), []
    buffer = filled(cache, "16MiB")

    def give_back(size):
        asked.append(size)
        buffer.release(cache.used_bytes - size, size)

    cache.on_reclaim(give_back)
    kept = filled(make("b"), "6MiB")
    assert (asked, cache.used_bytes, kept.size) == ([6 * MiB], 10 * MiB, 1 << 30)


def test_a_callback_that_fails_is_logged_and_keeps_the_memory(make, budget, caplog, monkeypatch):
    monkeypatch.setattr("kvcached.api.account.ASK_AGAIN", 600)
    owner = make("a")
    buffer = filled(owner, "16MiB")
    owner.on_reclaim(lambda size: 1 / 0)
    with pytest.raises(kvcached.OutOfMemory):
        make("b").buffer("1MiB").commit(0, "1MiB", timeout=0.5)
    assert wait_until(lambda: caplog.text.count("ZeroDivisionError")) == 1
    buffer.release(0, "16MiB")


def test_threads_whose_holds_do_not_fit_together_take_turns(make, driver):
    driver.load()
    holder = make("holder", "cuda:0")

    def hold(_):
        with holder.hold("600MiB", timeout=30):
            return tenant("holder").fixed_bytes

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(hold, range(9))) == [600 * MiB] * 9
    assert tenant("holder").fixed_bytes == 0


def test_what_fills_a_hold_is_counted_once(make, driver):
    driver.load()
    driver.set_outsider(100 * MiB)
    holder, other = make("holder", "cuda:0"), make("other", "cuda:0").buffer("1GiB")
    with holder.hold("200MiB"), holder.hold("200MiB"):
        assert tenant("holder").fixed_bytes == 400 * MiB
        with pytest.raises(kvcached.OutOfMemory):
            other.commit(0, "480MiB", timeout=0)
        driver.set_outsider(450 * MiB)
        other.commit(0, "470MiB", timeout=5)

        def refusal():
            with pytest.raises(kvcached.OutOfMemory) as caught:
                other.commit(0, "480MiB", timeout=1)
            return str(caught.value)

        wait_until(lambda: "other processes and contexts use 100" in refusal())
        driver.set_outsider(100 * MiB)
    other.commit(0, "870MiB", timeout=5)
    with pytest.raises(kvcached.OutOfMemory, match=r"other \(pid"), holder.hold("100MiB", 0):
        pass
    wait_until(lambda: tenant("holder").fixed_bytes == 0)


@pytest.mark.engine
def test_a_tenant_and_an_engine_take_memory_from_each_other(make, budget, ledger):
    env = {"ENABLE_KVCACHED": "1", "KVCACHED_DIR": str(ledger), "KVCACHED_IPC_NAME": "chat"}
    owner = make("trainer")
    pool = owner.block_pool(1000, "64KiB")
    with SimulatedEngine(env, options={"max_model_len": 16384}) as engine:
        serve(engine, prompts(40, 500))
        assert tenant("chat").used_bytes > 15 * MiB
        ids = pool.alloc(224)
        assert tenant("chat").used_bytes <= 2 * MiB
        # Too large for now, it waits and holds up nobody.
        (large,) = engine.submit(prompts(1, 14_000), 2)
        serve(engine, prompts(4, 200))
        assert not large.done()
        pool.free(ids)
        assert large.result(30).error is None
        assert owner.used_bytes <= 2 * MiB
