"""Processes that fight over one budget on a fake GPU, while they are killed and stopped."""

import multiprocessing
import os
import random
import signal
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

import kvcached
from kvcached.sizes import MiB
from tests.support.fake_driver import FakeDriver
from tests.support.memory import bytes_at
from tests.support.waiting import wait_until

BUDGET = 128 * MiB
BLOCKS, BLOCK_BYTES, SEGMENTS = 512, 96 << 10, 2
_STRIDE = 4096
"""One word in each page is written and checked."""


@dataclass
class Outcome:
    operations: int
    kills: int
    peak_bytes: int
    leaked_bytes: int
    leaked_files: int
    failures: int


def _tenant(seed, operations, slot):
    rng, live = random.Random(seed), {}
    FakeDriver.attach().load()
    tenant = kvcached.Tenant(device="cuda:0", weight=rng.choice([1, 3]))
    pool = tenant.block_pool(BLOCKS, BLOCK_BYTES, SEGMENTS)
    reservation = pool._region.sparse.reservation
    layers = [
        bytes_at(reservation, *extent).view(np.uint64).reshape(BLOCKS, -1)[:, :: _STRIDE // 8]
        for extent in pool._geometry.extents(0, BLOCKS)
    ]
    own = seed << 32
    while True:
        choice = rng.random()
        if choice < 0.5:
            with suppress(kvcached.OutOfMemory):
                for block in pool.alloc(rng.randrange(1, 24), timeout=0):
                    assert block not in live, "an id was handed out twice"
                    live[block] = mark = own | rng.getrandbits(32)
                    for layer in layers:
                        assert set((layer[block] >> 32).tolist()) <= {0, seed}, "foreign bytes"
                        layer[block] = mark
        elif choice < 0.97:
            gone = rng.sample(sorted(live), min(len(live), rng.randrange(1, 40)))
            for block in gone:
                mark = live.pop(block)
                assert all((layer[block] == mark).all() for layer in layers), "a live block changed"
            pool.free(gone)
        else:
            pool.trim()
        operations[slot] += 1


def _guarded(*args):
    try:
        _tenant(*args)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def run(folder, processes, operations, kills, seed=1):
    """Call it in a process of its own, which it forks. The driver is the judge of overdrafts."""
    driver, rng = FakeDriver(folder), random.Random(seed)
    os.environ.update(driver.env, KVCACHED_DIR=f"{folder}/ledger", KVCACHED_BUDGET=str(BUDGET))
    context = multiprocessing.get_context("fork")
    counts, seeds = context.RawArray("q", processes), iter(range(seed * 10**6, 10**9))

    def start(slot):
        process = context.Process(target=_guarded, args=(next(seeds), counts, slot))
        process.start()
        return process

    def end(process):
        process.kill()
        process.join()
        return process.exitcode != -signal.SIGKILL

    running = [start(slot) for slot in range(processes)]
    killed = failures = peak = 0
    while killed < kills or sum(counts) < operations:
        slot = rng.randrange(processes)
        stopped = rng.random() < 0.3 and running[slot].is_alive()
        if stopped:
            os.kill(running[slot].pid, signal.SIGSTOP)
        deadline = time.monotonic() + rng.uniform(0, 2 / processes)
        while time.monotonic() < deadline:
            # The driver adds up one process after another, so one reading alone can be too high.
            peak = max(peak, min(driver.used(), driver.used()))
            time.sleep(0.002)
        if stopped:
            os.kill(running[slot].pid, signal.SIGCONT)
        else:
            failures += end(running[slot])
            running[slot] = start(slot)
            killed += 1
    failures += sum(map(end, running)) + driver.violations
    wait_until(lambda: not kvcached.tenants())
    files = [name for name in os.listdir(f"{folder}/ledger") if not name.endswith(".new")]  # noqa: PTH208
    return Outcome(sum(counts), killed, peak, driver.used(), len(files), failures)
