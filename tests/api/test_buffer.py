import gc
import os
import weakref

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kvcached
from kvcached.api.heap import Heap
from kvcached.memory.sparse import SMALLEST_PAGE as PAGE
from kvcached.sizes import MiB
from tests.support.fake_driver import GRANULE
from tests.support.ledger import resident_bytes, tenant
from tests.support.waiting import wait_until

SIZE = 6 * PAGE + 100
edges = st.integers(0, SIZE) | st.sampled_from(range(0, SIZE, PAGE))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(changes=st.lists(st.tuples(st.booleans(), edges, edges), max_size=12))
def test_committed_bytes_keep_their_values_and_only_their_pages_are_backed(make, changes):
    with make() as owner:
        buffer, committed = owner.buffer(SIZE), np.zeros(SIZE, bool)
        view = np.from_dlpack(buffer)
        for commit, *ends in changes:
            start, end = sorted(ends)
            if commit:
                buffer.commit(start, end - start)
                assert not view[start:end][~committed[start:end]].any()
            elif committed[start:end].all():
                buffer.release(start, end - start)
            else:
                with pytest.raises(kvcached.Misuse, match="not committed"):
                    buffer.release(start, end - start)
                continue
            assert (view[np.flatnonzero(committed[:start])] == 9).all()
            committed[start:end] = commit
            view[np.flatnonzero(committed)] = 9
            assert owner.used_bytes == PAGE * len(set(np.flatnonzero(committed) // PAGE))


def test_committing_again_keeps_what_is_there(make):
    buffer = make().buffer("1MiB")
    buffer.commit(0, 10)
    np.from_dlpack(buffer)[:10] = 5
    buffer.commit(0, "1MiB")
    assert np.from_dlpack(buffer).sum() == 50


def test_memory_comes_and_goes_in_the_system_and_in_the_ledger(make):
    owner, before = make(), resident_bytes(os.getpid())
    buffer = owner.buffer("64GiB")
    buffer.commit("10GiB", "128MiB")
    assert resident_bytes(os.getpid()) - before > 120 * MiB
    wait_until(lambda: tenant("a").used_bytes == tenant("a").live_bytes == 128 * MiB)
    buffer.close()
    assert resident_bytes(os.getpid()) - before < 8 * MiB
    wait_until(lambda: tenant("a").used_bytes == 0)


def test_torch_and_numpy_see_the_same_bytes(make):
    import torch

    buffer = make().buffer("1GiB")
    buffer.commit(0, 4096)
    torch.from_dlpack(buffer)[:4096].view(torch.float32).fill_(1.5)
    assert np.from_dlpack(buffer)[:4096].view(np.float32).sum() == 1536


@pytest.mark.parametrize("how", ["close buffer", "close tenant", "collect"])
def test_a_view_outlives_its_owner_and_then_the_memory_goes(make, how):
    owner = make()
    buffer = owner.buffer("1GiB")
    buffer.commit(0, MiB)
    view = np.from_dlpack(buffer)
    {"close buffer": buffer.close, "close tenant": owner.close, "collect": lambda: None}[how]()
    del buffer
    gc.collect()
    view[:MiB] = 3
    assert (view[:MiB].sum(), owner.used_bytes) == (3 * MiB, MiB)
    del view
    wait_until(lambda: owner.used_bytes == 0)


@pytest.mark.parametrize(
    ("call", "args", "complaint"),
    [
        ("commit", (0, -1), "size: -1 is not a size"),
        ("commit", (-4096, 4096), "offset: -4096 is not a size"),
        ("commit", ("1MiB", "4MiB"), "outside a buffer"),
        ("commit", (0, 1, -1), "timeout=-1"),
        ("release", (0, "2MiB"), "1048576 to 2097152 are not committed"),
    ],
)
def test_misuse_raises_and_changes_nothing(make, call, args, complaint):
    owner = make()
    buffer = owner.buffer("4MiB")
    buffer.commit(0, MiB)
    with pytest.raises(kvcached.Misuse, match=complaint):
        getattr(buffer, call)(*args)
    assert owner.used_bytes == MiB


def test_on_a_gpu_a_release_waits_for_queued_work_and_a_refusal_is_out_of_memory(make, driver):
    driver.load()
    owner = make(device="cuda:0")
    buffer = owner.buffer("8GiB")
    buffer.commit(100, 2 * GRANULE)
    assert (buffer.__dlpack_device__(), driver.used()) == ((2, 0), 3 * GRANULE)
    driver.queue_work()
    buffer.release(100, 2 * GRANULE)
    driver.fail_call(2, name="cuMemCreate")
    with pytest.raises(kvcached.OutOfMemory, match="cuMemCreate failed"):
        buffer.commit(0, 4 * GRANULE, timeout=0)
    assert driver.used() == owner.used_bytes == 0
    driver.fail_call(2, name="cuMemCreate")
    buffer.commit(0, 4 * GRANULE)
    assert driver.used() == 4 * GRANULE


def test_a_heap_packs_allocations_and_has_its_framework_drop_the_cache_when_asked(make, driver):
    driver.load()
    cache = []
    heap = Heap(
        make(device="cuda:0"),
        cached=lambda: 8 * MiB * len(cache),
        drop=lambda: [heap.free(cache.pop()) for _ in list(cache)],
    )
    small = [heap.malloc(1000) for _ in range(100)]
    assert (len(set(small)), driver.used()) == (100, GRANULE)
    cache += [heap.malloc(8 * MiB) for _ in range(8)]
    assert all(driver.is_accessible(address, 8 * MiB) for address in cache)
    make("b", "cuda:0").buffer("1GiB").commit(0, "940MiB")
    assert not cache
    assert all(driver.is_accessible(address, 1000) for address in small)


def test_a_full_heap_collects_garbage_first_and_then_raises_a_memory_error(make):
    class Array:
        def __init__(self):
            self.cycle = self
            weakref.finalize(self, heap.free, heap.malloc(6 * MiB))

    heap = Heap(make(limit="8M"), cached=int, drop=int)
    gc.disable()
    try:
        Array()
        kept = Array()
    finally:
        gc.enable()
    with pytest.raises(MemoryError, match=r"at most 8\.0 MiB"):
        heap.malloc(6 * MiB)
    assert kept.cycle is kept
