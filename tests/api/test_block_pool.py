import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvcached
from kvcached.sizes import MiB
from tests.support.waiting import holds_for, wait_until


def blocks_of(pool, segment):
    return np.from_dlpack(pool.segment(segment)).reshape(pool.num_blocks, pool.block_bytes)


@pytest.mark.parametrize(
    "bad",
    [
        lambda live, freed: [freed],
        lambda live, freed: [live[0], live[1], live[0]],
        lambda live, freed: [live[0], 99],
        lambda live, freed: [live[0], -1],
    ],
    ids=["freed before", "named twice", "foreign", "negative"],
)
def test_a_bad_free_raises_and_frees_nothing(make, bad):
    pool = make().block_pool(100, 4096)
    *live, freed = pool.alloc(4)
    pool.free([freed])
    with pytest.raises(kvcached.Misuse, match=f"Block {bad(live, freed)[-1]} is not allocated"):
        pool.free(bad(live, freed))
    assert sorted(pool.alloc(97) + live) == list(range(100))
    pool.free(live)


def test_ids_may_be_any_integers_but_nothing_else(make):
    pool = make().block_pool(4, 4096)
    pool.alloc(4)
    with pytest.raises(TypeError):
        pool.free([0.0])
    pool.free(np.array([0, 1]))
    pool.free([np.int64(2)])
    pool.free(iter([3]))
    assert [type(block) for block in pool.alloc(4)] == [int] * 4


def test_counts_of_nothing_and_of_too_much(make):
    pool = make(limit="1MiB").block_pool(100, "64KiB")
    assert pool.alloc(0) == []
    pool.free([])
    with pytest.raises(kvcached.Misuse, match="-1 blocks"):
        pool.alloc(-1)
    with pytest.raises(kvcached.OutOfMemory, match="has 100 blocks"):
        pool.alloc(101)
    with pytest.raises(kvcached.OutOfMemory, match=r"at most 1\.0 MiB"):
        pool.alloc(17)
    assert len(pool.alloc(16)) == 16


def test_blocks_that_divide_no_page_keep_their_bytes_while_others_come_and_go(make):
    owner, rng, live = make(), random.Random(0), {}
    pool = owner.block_pool(2000, 24_000, segments=2)
    layers = [blocks_of(pool, 0), blocks_of(pool, 1)]
    for step in range(1, 120):
        if rng.random() < 0.5:
            for block in pool.alloc(rng.randrange(60)):
                assert block not in live
                live[block] = layers[0][block] = layers[1][block] = step
        else:
            gone = list(live)[rng.randrange(len(live) + 1) :][:80]
            pool.free(gone)
            live = {block: mark for block, mark in live.items() if block not in gone}
            pool.trim()
        assert all(layer[b, 0] == layer[b, -1] == m for b, m in live.items() for layer in layers)
    pool.free(live)
    pool.trim()
    assert owner.used_bytes == 0


def test_one_high_block_does_not_keep_the_rest_from_a_neighbour(make, monkeypatch):
    monkeypatch.setenv("KVCACHED_BUDGET", "64MiB")
    pool = make("a").block_pool(4096, "64KiB")
    *rest, kept = sorted(pool.alloc(1000))
    blocks_of(pool, 0)[kept] = 7
    pool.free(rest)
    make("b").buffer("1GiB").commit(0, 56 * MiB, timeout=10)
    assert (blocks_of(pool, 0)[kept] == 7).all()


def test_threads_never_get_the_same_block(make):
    pool = make().block_pool(10_000, 4096)
    marks = blocks_of(pool, 0)[:, 0]

    def churn(mark):
        rng = random.Random(mark)
        for turn in range(300):
            ids = pool.alloc(rng.randrange(1, 200))
            marks[ids] = mark
            if turn % 50 == 0:
                pool.trim()
            assert (marks[ids] == mark).all()
            pool.free(ids)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(churn, range(6)))


def test_a_tenant_that_reads_the_ledger_seldom_still_notices_an_outsider(make, driver, monkeypatch):
    monkeypatch.setattr("kvcached.sharing.clerk.REST_PER_NEIGHBOUR", 600)
    driver.load()
    make("neighbour", "cuda:0")
    pool = (owner := make(device="cuda:0")).block_pool(64, "2MiB")
    pool.free(pool.alloc(64))
    holds_for(lambda: owner.used_bytes == 128 * MiB, 0.5)
    driver.set_outsider(driver.capacity - 128 * MiB)
    wait_until(lambda: owner.used_bytes < 128 * MiB)
