import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import kvcached
from kvcached.sizes import MiB
from tests.support.waiting import holds_for, wait_until


@pytest.fixture
def graph(monkeypatch, driver):
    """Makes graphs that capture nothing, since torch's own need a GPU."""
    driver.load()

    class CUDAGraph:
        def capture_begin(self, refuse=False):
            if refuse:
                raise RuntimeError("not on this stream")

        def capture_end(self):
            pass

    monkeypatch.setitem(sys.modules, "torch.cuda.graphs", SimpleNamespace(CUDAGraph=CUDAGraph))
    return CUDAGraph


def with_spare(tenant):
    pool = tenant.block_pool(8, "2MiB")
    pool.free(pool.alloc(8))
    return pool


def test_a_neighbour_gets_its_memory_only_after_the_capture(graph, make, monkeypatch):
    monkeypatch.setenv("KVCACHED_BUDGET", "16MiB")
    ours, buffer = make("ours", "cuda:0"), make("theirs", "cuda:0").buffer("16MiB")
    with with_spare(ours), ThreadPoolExecutor() as threads:
        (capture := graph()).capture_begin()
        claim = threads.submit(buffer.commit, 0, "16MiB")
        holds_for(lambda: ours.used_bytes == 16 * MiB and not claim.done(), 0.3)
        capture.capture_end()
        claim.result(10)
        assert ours.used_bytes == 0


def test_a_capture_begins_only_after_a_release_that_is_under_way(graph, make, driver):
    tenant = make("ours", "cuda:0")
    pool = with_spare(tenant)
    driver.queue_kernel(0, 0, 0.5)
    before = driver.calls()["cuCtxSynchronize"]
    (trim := threading.Thread(target=pool.trim)).start()
    wait_until(lambda: driver.calls()["cuCtxSynchronize"] > before)
    (capture := graph()).capture_begin()
    assert tenant.used_bytes == 0
    capture.capture_end()
    trim.join()


def test_the_capturing_thread_may_take_memory_but_releases_none(graph, make, driver):
    tenant = make("ours", "cuda:0")
    pool, buffer = with_spare(tenant), tenant.buffer("2MiB")
    (capture := graph()).capture_begin()
    before = driver.calls()["cuCtxSynchronize"]
    buffer.commit(0, "2MiB")
    pool.trim()
    for release in (lambda: buffer.release(0, "2MiB"), pool.close, tenant.close):
        with pytest.raises(kvcached.Misuse, match="captures a CUDA graph"):
            release()
    assert (tenant.used_bytes, driver.calls()["cuCtxSynchronize"]) == (18 * MiB, before)
    capture.capture_end()
    tenant.close()
    assert tenant.used_bytes == 0


def test_a_capture_that_fails_to_begin_or_is_dropped_holds_nothing_up(graph, make):
    pool = with_spare(tenant := make("ours", "cuda:0"))
    with pytest.raises(RuntimeError):
        (refused := graph()).capture_begin(refuse=True)
    graph().capture_begin()
    pool.trim()
    assert refused and tenant.used_bytes == 0


def test_memory_that_is_dropped_during_a_capture_goes_after_it(graph, make, driver):
    tenant = make("ours", "cuda:0")
    with tenant.buffer("2MiB") as closed:
        closed.commit(0, "2MiB")
        dropped = [closed.__dlpack__(), with_spare(tenant)]
    (capture := graph()).capture_begin()
    before = driver.calls()["cuCtxSynchronize"]
    dropped.clear()
    holds_for(lambda: driver.calls()["cuCtxSynchronize"] == before, 0.3)
    capture.capture_end()
    wait_until(lambda: tenant.used_bytes == 0)


def test_torch_has_the_methods_that_are_wrapped(make, driver):
    import torch

    driver.load()
    make("ours", "cuda:0")
    for method in (torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.capture_end):
        assert method.__code__.co_filename.endswith("captures.py")


@pytest.mark.gpu
def test_a_real_graph_survives_a_trim_during_its_capture(make):
    import torch

    pool = with_spare(tenant := make("ours", "cuda:0"))
    ones, capture = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor() as threads:
        with torch.cuda.graph(capture):
            trim = threads.submit(kvcached.trim, "ours")
            holds_for(lambda: not trim.done(), 0.5)
            twos = ones * 2
        trim.result(10)
    capture.replay()
    assert (twos.sum().item(), tenant.used_bytes, pool.spare_bytes) == (16, 0, 0)
