import ctypes
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint64
from pathlib import Path

import pytest

from tests.support.fake_driver import GRANULE, FakeDriver

INVALID_VALUE, OUT_OF_MEMORY, NO_CONTEXT, ILLEGAL_ADDRESS = 1, 2, 201, 700
PR_SET_NAME = 15


class Cuda:
    """The driver as a client sees it, with a context current and a range reserved."""

    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so.1")
        assert self.cuInit(0) == 0
        self.context = self.output(self.cuDevicePrimaryCtxRetain, 0)
        assert self.cuCtxPushCurrent_v2(self.context) == 0
        self.base = self.output(self.cuMemAddressReserve, 8 * GRANULE, 0, 0, 0)
        self.properties = (c_int * 8)(1, 0, 1, 0)

    def __getattr__(self, name):
        function = getattr(self._library, name)
        return lambda *args: function(*(c_uint64(a) if isinstance(a, int) else a for a in args))

    def output(self, function, *args):
        value = c_uint64()
        assert function(byref(value), *args) == 0
        return value.value

    def create(self, size=GRANULE):
        return self.output(self.cuMemCreate, size, self.properties, 0)

    def try_create(self, size=GRANULE):
        return self.cuMemCreate(byref(c_uint64()), size, self.properties, 0)

    def allow(self, address, size):
        return self.cuMemSetAccess(address, size, (c_int * 3)(1, 0, 3), 1)

    def back(self, address, size=GRANULE):
        handle = self.create(size)
        assert self.cuMemMap(address, size, 0, handle, 0) == 0
        assert self.allow(address, size) == 0
        return handle


@pytest.fixture
def driver(tmp_path):
    return FakeDriver(tmp_path, capacity=8 * GRANULE, devices=2)


@pytest.fixture
def cuda(driver):
    driver.load()
    return Cuda()


def start_client(driver, code, **env):
    return subprocess.Popen(
        [sys.executable, "-c", f"from {__name__} import *; cuda = Cuda(); {code}"],
        cwd=Path(__file__).parents[2],
        env=os.environ | driver.env | env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def test_memory_starts_as_nan_and_returns_after_both_release_and_unmap(driver, cuda):
    assert cuda.cuMemRelease(cuda.back(cuda.base)) == 0
    assert ctypes.string_at(cuda.base, GRANULE) == b"\xff" * GRANULE
    assert (driver.used(), driver.handles(), driver.mappings()) == (GRANULE, 0, 1)
    assert cuda.cuMemUnmap(cuda.base, GRANULE) == 0
    assert cuda.cuMemAddressFree(cuda.base, 8 * GRANULE) == 0
    assert (driver.used(), driver.mappings(), driver.reservations()) == (0, 0, 0)
    assert driver.violations == 0


MISUSES = {
    "odd size": lambda c: c.try_create(4096),
    "misaligned": lambda c: c.cuMemMap(c.base + 4 * GRANULE + 4096, GRANULE, 0, c.create(), 0),
    "unreserved": lambda c: c.cuMemMap(c.base + 7 * GRANULE, 2**22, 0, c.create(2**22), 0),
    "double map": lambda c: c.cuMemMap(c.base + GRANULE, GRANULE, 0, c.create(), 0),
    "part of a handle": lambda c: c.cuMemMap(c.base + 4 * GRANULE, GRANULE, 0, c.create(2**22), 0),
    "partial unmap": lambda c: c.cuMemUnmap(c.base, GRANULE),
    "unmap a hole": lambda c: c.cuMemUnmap(c.base, 3 * GRANULE),
    "access to a hole": lambda c: c.allow(c.base, 3 * GRANULE),
    "free while mapped": lambda c: c.cuMemAddressFree(c.base, 8 * GRANULE),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_misuse_is_refused_and_counted(driver, cuda, misuse):
    cuda.back(cuda.base, 2 * GRANULE)
    assert MISUSES[misuse](cuda) == INVALID_VALUE
    assert driver.violations == 1


def test_unmap_is_refused_until_outstanding_work_is_synchronised(driver, cuda):
    cuda.back(cuda.base)
    cuda.back(cuda.base + GRANULE)
    stream = cuda.output(cuda.cuStreamCreate, 1)
    assert cuda.cuMemsetD8Async(cuda.base + GRANULE - 1, 7, 2, stream) == 0
    assert cuda.cuMemUnmap(cuda.base, GRANULE) == INVALID_VALUE
    assert cuda.cuStreamSynchronize(stream) == 0
    assert ctypes.string_at(cuda.base + GRANULE - 2, 4) == b"\xff\x07\x07\xff"
    driver.queue_work()
    assert cuda.cuMemUnmap(cuda.base, GRANULE) == INVALID_VALUE
    assert cuda.cuCtxSynchronize() == 0
    assert cuda.cuMemUnmap(cuda.base, 2 * GRANULE) == 0


def test_touching_inaccessible_memory_is_a_sticky_error(cuda):
    assert cuda.cuMemMap(cuda.base, GRANULE, 0, cuda.create(), 0) == 0
    assert cuda.cuMemsetD8Async(cuda.base, 0, 1, 0) == ILLEGAL_ADDRESS
    assert cuda.try_create() == ILLEGAL_ADDRESS


def test_each_thread_needs_a_context_and_is_known_by_name(driver, cuda):
    def create_from_a_named_thread():
        ctypes.CDLL(None).prctl(PR_SET_NAME, b"mapper")
        return cuda.try_create()

    with ThreadPoolExecutor() as pool:
        assert pool.submit(create_from_a_named_thread).result() == NO_CONTEXT
    assert driver.calling_threads("cuMemCreate") == {"mapper"}


@pytest.mark.parametrize(
    ("code", "death"),
    [("cuda.cuMemRelease(5)", signal.SIGABRT), ("ctypes.string_at(cuda.base, 8)", signal.SIGSEGV)],
)
def test_invalid_handles_and_holes_end_the_process(driver, code, death):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    with start_client(driver, f"{no_core}; {code}") as client:
        assert client.wait() == -death


def test_processes_share_capacity_and_the_dead_return_theirs(driver, cuda):
    with start_client(driver, "cuda.create(7 * GRANULE); print(flush=True); input()") as client:
        client.stdout.readline()
        client.send_signal(signal.SIGSTOP)
        results = [cuda.try_create(), cuda.try_create()]
        client.kill()
    assert results == [0, OUT_OF_MEMORY]
    assert driver.used() == GRANULE
    assert cuda.try_create(7 * GRANULE) == 0


def test_visible_devices_are_renumbered(tmp_path):
    driver = FakeDriver(tmp_path, devices=2, context_bytes=100)
    code = "cuda.create(); print(flush=True); sys.stdin.read()"
    with start_client(driver, code, CUDA_VISIBLE_DEVICES="1") as client:
        client.stdout.readline()
        assert driver.contexts() == {(client.pid, 1)}
        assert (driver.used(0), driver.used(1)) == (0, GRANULE + 100)


def test_an_injected_fault_strikes_once(driver, cuda):
    driver.fail_call(2, name="cuMemCreate")
    assert [cuda.try_create() for _ in range(3)] == [0, OUT_OF_MEMORY, 0]
    assert (driver.calls()["cuMemCreate"], driver.violations) == (3, 0)


def test_latency_is_paid_for_each_mapping(driver, cuda):
    for index in range(4):
        cuda.back(cuda.base + index * GRANULE)
    driver.set_latency({"cuMemUnmap": 0.01})
    start = time.perf_counter()
    assert cuda.cuMemUnmap(cuda.base, 4 * GRANULE) == 0
    assert time.perf_counter() - start >= 0.04


def test_accounting_only_poses_as_a_large_device(tmp_path):
    driver = FakeDriver(tmp_path, capacity=80 * 2**30, accounting_only=True)
    driver.load()
    driver.set_outsider(10 * 2**30)
    cuda, size = Cuda(), 70 * 2**30
    base = cuda.output(cuda.cuMemAddressReserve, size, 0, 0, 0)
    cuda.back(base, size)
    assert cuda.cuMemsetD8Async(base, 1, size, 0) == 0
    assert cuda.try_create() == OUT_OF_MEMORY
