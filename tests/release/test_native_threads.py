"""The native core used from many threads at once. test_sanitizers.py runs this too."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvcached.memory import _native
from kvcached.memory.device import cuda_device, host_device
from tests.support.fake_driver import GRANULE
from tests.support.memory import bytes_at
from tests.support.waiting import wait_until

SLOTS = 4


def churn(backend, notify, seed):
    """Queue jobs, and drop the mapper, the reservation and a view in any order meanwhile."""
    rng = random.Random(seed)
    for _ in range(10):
        reservation = _native.Reservation(backend, SLOTS * GRANULE)
        mapper, backed, jobs = _native.Mapper(reservation, notify), set(), []
        for _ in range(12):
            extent = rng.randrange(SLOTS) * GRANULE, GRANULE
            if extent in backed:
                jobs.append(mapper.release([extent]))
            else:
                jobs.append(mapper.back([extent], after=jobs[-1] if jobs else None))
                if rng.random() < 0.3:
                    assert jobs[-1].wait(60)
                    data = bytes_at(reservation, extent[0], 4096)
                    assert not data.any()
                    data[:] = 1
                    del data
            backed ^= {extent}
            assert reservation.backed_bytes <= reservation.size
        owners = [reservation, mapper, reservation.view(0, GRANULE)]
        del reservation, mapper
        while owners:
            owners.pop(rng.randrange(len(owners)))
        assert all(job.wait(60) and not job.error for job in jobs)


@pytest.mark.parametrize("kind", ["host", "cuda"])
def test_threads_that_share_a_backend_leave_nothing_behind(kind, driver):
    driver.load()
    backend = (host_device() if kind == "host" else cuda_device(0)).backend
    notify = os.eventfd(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: churn(backend, notify, seed), range(4)))
    os.close(notify)
    wait_until(lambda: (backend.backed_bytes, driver.used(), driver.reservations()) == (0, 0, 0))
