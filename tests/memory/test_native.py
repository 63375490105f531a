"""The native core: the host backend, and the CUDA backend over the fake driver."""

import gc
import os
import signal
import subprocess
import sys
import time
from itertools import count

import numpy as np
import pytest

from kvcached.memory import _native
from kvcached.memory.device import cuda_device, host_device
from kvcached.sizes import MiB
from tests.support.fake_driver import GRANULE, FakeDriver
from tests.support.ledger import resident_bytes
from tests.support.memory import bytes_at
from tests.support.waiting import wait_until


@pytest.fixture
def notify():
    yield (fd := os.eventfd(0))
    os.close(fd)


@pytest.fixture(params=["host", "cuda"])
def backend(request, driver):
    driver.load()
    return (host_device() if request.param == "host" else cuda_device(0)).backend


def finish(job):
    assert job.wait(30)
    return job.error


def python(code, **env):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True
    )


def test_memory_is_zero_when_backed_and_again_after_release(backend, notify):
    reservation = _native.Reservation(backend, 8 * GRANULE)
    mapper, extent = _native.Mapper(reservation, notify), (2 * GRANULE, 2 * GRANULE)
    for _ in range(2):
        assert not finish(mapper.back([extent]))
        assert reservation.backed_bytes == 2 * GRANULE
        data = bytes_at(reservation, *extent)
        assert not data.any()
        data[:] = 7
        assert not finish(mapper.release([(0, reservation.size)]))
        assert reservation.backed_bytes == 0
    assert os.eventfd_read(notify) > 0


@pytest.mark.parametrize(
    ("call", "extents", "complaint"),
    [
        ("back", [(4 * GRANULE, GRANULE), (GRANULE, 2 * GRANULE)], "not backed yet"),
        ("back", [(4 * GRANULE + 1, GRANULE)], "whole granules"),
        ("back", [(7 * GRANULE, 2 * GRANULE)], "outside"),
        ("release", [(GRANULE, GRANULE)], "part of a mapping"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(backend, notify, call, extents, complaint):
    reservation = _native.Reservation(backend, 8 * GRANULE)
    mapper = _native.Mapper(reservation, notify)
    finish(mapper.back([(0, 2 * GRANULE)]))
    assert complaint in finish(getattr(mapper, call)(extents))
    assert reservation.backed_bytes == 2 * GRANULE


def test_host_memory_comes_and_goes_as_the_system_sees_it(notify):
    reservation = _native.Reservation(host_device().backend, 1 << 40)
    mapper, before = _native.Mapper(reservation, notify), resident_bytes(os.getpid())
    finish(mapper.back([(1 << 39, 128 * MiB)]))
    assert resident_bytes(os.getpid()) - before > 120 * MiB
    finish(mapper.release([(0, 1 << 40)]))
    assert resident_bytes(os.getpid()) - before < 8 * MiB


def test_a_hole_faults():
    result = python(
        "import ctypes; from kvcached.memory._native import *; "
        "r = Reservation(host_backend(), 4096); ctypes.string_at(r.address, 1)"
    )
    assert result.returncode == -signal.SIGSEGV


def test_a_view_shares_the_bytes_and_keeps_them_alive(notify):
    reservation = _native.Reservation(host_device().backend, 4 * GRANULE)
    finish(_native.Mapper(reservation, notify).back([(GRANULE, GRANULE)]))
    view = np.from_dlpack(reservation.view(GRANULE, GRANULE))
    assert view.ctypes.data == reservation.address + GRANULE
    with pytest.raises(ValueError, match="outside"):
        reservation.view(GRANULE, 4 * GRANULE)
    del reservation
    gc.collect()
    view[:] = 1
    assert view.sum() == GRANULE


def test_a_gpu_view_names_its_device_and_dropping_it_frees_everything(driver, notify):
    driver.load()
    reservation = _native.Reservation(cuda_device(0).backend, 4 * GRANULE)
    finish(_native.Mapper(reservation, notify).back([(0, GRANULE)]))
    view = reservation.view(0, GRANULE)
    assert view.__dlpack_device__() == (2, 0)
    del reservation
    assert driver.used() == GRANULE
    del view
    wait_until(lambda: (driver.used(), driver.reservations(), driver.contexts()) == (0, 0, set()))


def test_whichever_driver_call_fails_the_accounts_return_to_what_they_were(driver, notify):
    driver.load()
    reservation = _native.Reservation(cuda_device(0).backend, 16 * GRANULE)
    mapper, failures = _native.Mapper(reservation, notify), 0
    holes = [(index * GRANULE, 2 * GRANULE) for index in (4, 8, 12)]
    finish(mapper.back([(0, GRANULE)]))

    def accounts():
        return reservation.backed_bytes, driver.used(), driver.mappings(), driver.handles()

    before = accounts()
    for n in count(1):
        driver.fail_call(n)
        if finish(mapper.back(holes, [(0, 100)])):
            failures += 1
            assert accounts() == before
        assert not finish(mapper.release([(GRANULE, 15 * GRANULE)]))
        assert accounts() == before
        if driver.fault_pending:
            driver.fail_call(0)
            break
    assert failures > 12


def test_a_job_is_left_out_if_the_one_before_it_failed(driver, notify):
    driver.load()
    reservation = _native.Reservation(cuda_device(0).backend, 2 * driver.capacity)
    mapper = _native.Mapper(reservation, notify)
    too_large = mapper.back([(GRANULE, driver.capacity + GRANULE)])
    assert "OUT_OF_MEMORY" in finish(mapper.back([(0, GRANULE)], after=too_large))
    assert driver.used() == 0


def test_release_waits_for_the_kernels_queued_before_it(driver, notify):
    driver.load()
    reservation = _native.Reservation(cuda_device(0).backend, GRANULE)
    mapper = _native.Mapper(reservation, notify)
    finish(mapper.back([(0, GRANULE)]))
    driver.queue_kernel(reservation.address, GRANULE, 0.2)
    assert not finish(mapper.release([(0, GRANULE)]))
    assert (driver.used(), driver.violations) == (0, 0)


def test_the_mapper_works_while_python_holds_the_gil(driver, notify):
    driver.load()
    reservation = _native.Reservation(cuda_device(0).backend, 8 * GRANULE)
    mapper, interval = _native.Mapper(reservation, notify), sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        job, deadline = mapper.back([(0, 8 * GRANULE)]), time.monotonic() + 20
        while not job.done and time.monotonic() < deadline:
            pass
    finally:
        sys.setswitchinterval(interval)
    assert reservation.backed_bytes == 8 * GRANULE


def test_reordered_devices_get_the_right_key_context_and_bytes(tmp_path):
    driver = FakeDriver(tmp_path, devices=3)
    result = python(
        """
import os
from kvcached.memory import _native, device
from tests.support.fake_driver import FakeDriver
driver, gpu = FakeDriver.attach(), device.cuda_device(0)
assert not driver.contexts()
reservation = _native.Reservation(gpu.backend, 4 << 20)
_native.Mapper(reservation, os.eventfd(0)).back([(0, 4 << 20)]).wait(30)
print(gpu.key, [driver.used(n) >> 20 for n in range(3)], [n for _, n in driver.contexts()])
""",
        CUDA_VISIBLE_DEVICES="2,0",
        **driver.env,
    )
    assert result.stdout.strip() == f"{driver.uuid(2)} [0, 0, 4] [2]", result.stderr
    assert driver.violations == 0
