"""How the cost of a claim grows with the tenants, and that of a step with the pool.

A claim reads every tenant's row, so its work grows with their number. A step does the same work
whatever the pool holds; stock vLLM shows what a large heap alone costs.
"""

import os
import statistics
import time
from unittest import mock

import kvcached
from benchmarks.rig import step_clock, traffic
from benchmarks.rig.crowd import crowd
from benchmarks.rig.devices import SimulatedH100
from benchmarks.rig.models import TINY
from benchmarks.rig.report import OURS, Check, Figure, by_column
from kvcached.sizes import MiB
from tests.support.remote import remote_process
from tests.support.simulated import StepTime
from tests.support.simulated.model import BLOCK_TOKENS

TENANTS = (2, 4, 8, 16, 32, 64)
POOLS = (10**3, 10**4, 10**5, 10**6)
CLAIM, CLAIMS = 2 * MiB, 20
LONGEST = 131_072


def _claims(count, contended, repeats):
    """Per claim: microseconds of waiting, and of CPU in all tenants. In a process of its own.

    Under contention the budget is full, and each claim makes a neighbour give up a spare block.
    """
    spare = -(-CLAIMS * repeats // (count - 1)) if contended else 0
    budget = {"KVCACHED_BUDGET": str((count - 1) * spare * CLAIM)} if contended else {}
    with (
        mock.patch.dict(os.environ, budget),
        kvcached.Tenant("claimant", "cuda:0") as tenant,
        crowd(count - 1, "cuda:0", spare, CLAIM) as their_cpu,
    ):
        buffer, rounds = tenant.buffer(CLAIMS * repeats * CLAIM), []
        for repeat in range(repeats):
            waits, before = [], their_cpu() + time.process_time()
            for index in range(repeat * CLAIMS, (repeat + 1) * CLAIMS):
                began = time.perf_counter()
                buffer.commit(index * CLAIM, CLAIM)
                waits.append(time.perf_counter() - began)
                time.sleep(0.02)
            spent = their_cpu() + time.process_time() - before
            rounds.append({"wait": statistics.mean(waits), "CPU, all tenants": spent / CLAIMS})
    return by_column(rounds, lambda seconds: 1e6 * seconds)


def _by_tenants(options, contended):
    counts, first = [int(count) for count in options.sweep(TENANTS)], None
    for count in counts:
        with SimulatedH100() as gpu, remote_process(**gpu.driver.env) as call:
            samples = call(_claims, count, contended, len(options.seeds(5)))
        first = first or samples
        measure = "A claim from a full budget, µs" if contended else "A claim of free memory, µs"
        checks = [
            Check(
                f"{name}: growth ÷ the tenants'",
                [x / statistics.median(first[name]) * counts[0] / count for x in values],
                at_most=1,
            )
            for name, values in samples.items()
            if count > counts[0]
        ]
        yield Figure(measure, f"{count} tenants", samples, checks)


def _by_pool(options):
    for blocks in (max(10**3, int(each * options.scale)) for each in POOLS):
        tokens, size = blocks * BLOCK_TOKENS, blocks * TINY.shape.block_bytes
        longest = min(LONGEST, tokens // 2)
        settings = {"max_model_len": longest, "max_num_batched_tokens": longest}
        settings |= {"max_num_seqs": 32, "kv_cache_memory_bytes": size}
        with SimulatedH100() as gpu:
            engines = {
                name or "stock": gpu.engine(name, TINY, settings, step_time=StepTime(0.001))
                for name in (None, OURS)
            }
            for arrival in traffic.unique([0] * (tokens // longest + 1), longest - 1, 1):
                prompt = arrival.tokens()
                for future in [engine.submit([prompt], 1)[0] for engine in engines.values()]:
                    future.result()
            batches = (traffic.unique([0] * 32, 128, 128) for _ in options.seeds(15))
            costs = step_clock.in_turns(engines, batches)
        figure = Figure("A step of 32 requests, pool full, µs", f"{blocks:,} blocks", costs)
        yield figure.compare("÷ stock", OURS, "stock", at_most=1.05)


def run(options):
    yield from _by_tenants(options, contended=False)
    yield from _by_tenants(options, contended=True)
    yield from _by_pool(options)
