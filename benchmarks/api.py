"""The Python API on host memory, with vLLM's own block pool beside ours."""

import os
import tempfile
import timeit
from unittest import mock

import kvcached
from benchmarks.rig.report import OURS, Figure, by_column
from kvcached.sizes import GiB, MiB, format_size

POOLS = ((10**3, 16), (10**4, 16), (10**5, 16), (10**6, 16), (10**6, 4096))
"""Blocks in the pool, half of them in use, and blocks in each call."""
SIZES = (2 * MiB, 64 * MiB, GiB)


def _time(calls, number, repeats, unit):
    rounds = [
        {name: timeit.timeit(call, number=number) / number for name, call in calls.items()}
        for _ in repeats
    ]
    return by_column(rounds, lambda seconds: seconds / unit)


def _pools(tenant, blocks, count, options):
    from vllm.v1.core.block_pool import BlockPool

    ours, stock = tenant.block_pool(blocks, 64), BlockPool(blocks, True, 16)
    ours.alloc(blocks // 2)
    stock.get_new_blocks(blocks // 2)
    calls = {
        "vLLM's pool": lambda: stock.free_blocks(stock.get_new_blocks(count)),
        OURS: lambda: ours.free(ours.alloc(count)),
    }
    samples = _time(calls, 400_000 // count, options.seeds(9), 1e-6)
    figure = Figure("alloc and free, µs", f"{count:,} of {blocks:,} blocks", samples)
    return figure.compare("÷ vLLM's", OURS, "vLLM's pool")


def _memory(tenant, size, options):
    buffer = tenant.buffer(size)

    def hold():
        with tenant.hold(size):
            pass

    calls = {
        "commit and release": lambda: (buffer.commit(0, size), buffer.release(0, size)),
        "hold": hold,
        "reserve and close": lambda: tenant.buffer(size).close(),
    }
    samples = _time(calls, min(20, max(1, GiB // size)), options.seeds(5), 1e-3)
    return Figure("Calls, ms", format_size(size), samples)


def run(options):
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        mock.patch.dict(os.environ, KVCACHED_DIR=folder),
        kvcached.Tenant(device="cpu") as tenant,
    ):
        yield from (_memory(tenant, size, options) for size in SIZES)
        yield from (_pools(tenant, *each, options) for each in POOLS)
