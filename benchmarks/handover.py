"""How long a request waits for 1 GiB that a neighbour holds as cache.

The forward pass of the asking engine takes no time, so its time to first token is the hand-over
plus vLLM's own handling of the request, which the first row shows alone.
"""

import itertools
import time

import numpy as np

import kvcached
from benchmarks.rig.devices import SimulatedH100
from benchmarks.rig.models import LLAMA_8B
from benchmarks.rig.report import Check, Figure
from kvcached.sizes import GiB, MiB
from tests.support.ledger import tenant
from tests.support.simulated import StepTime
from tests.support.simulated.load import prompts

STEP, TRIALS = 0.020, 100
TOKENS_PER_GIB = GiB // LLAMA_8B.shape.token_bytes
_seeds = itertools.count()


def start(gpu, name, step=0, **variables):
    settings = {"max_num_batched_tokens": 16384, "max_num_seqs": 128}
    return gpu.engine(name, LLAMA_8B, settings, step_time=StepTime(step), **variables)


def gibibytes(count):
    return prompts(count, TOKENS_PER_GIB, next(_seeds))


def first_token_ms(engine):
    time.sleep(0.05)
    (result,) = engine.generate(gibibytes(1), 1)
    assert result.error is None
    return 1e3 * (result.first_token_at - result.arrived_at)


def refill(engine, name, size):
    while tenant(name).used_bytes < size - 128 * MiB:
        engine.generate(gibibytes(1), 1)
        time.sleep(0.03)


def already_backed(trials):
    with SimulatedH100() as gpu:
        taker = start(gpu, "taker", limit="16G")
        refill(taker, "taker", 16 * GiB)
        return [first_token_ms(taker) for _ in range(trials)]


def between_full_tenants(trials):
    """The taker's own cache is the hotter, so the giver's pays."""
    with SimulatedH100() as gpu:
        giver = start(gpu, "giver", budget="32G", limit="16G")
        taker = start(gpu, "taker", limit="16G")
        refill(giver, "giver", 16 * GiB)
        time.sleep(3)
        hot, times = gibibytes(16), []
        for _ in range(trials):
            taker.generate(hot, 1)
            kvcached.set_limit("taker", None)
            times.append(first_token_ms(taker))
            assert tenant("taker").used_bytes >= 17 * GiB - 128 * MiB > tenant("giver").used_bytes
            kvcached.set_limit("taker", "16G")
            refill(giver, "giver", 16 * GiB)
        return times


def to_a_cold_tenant(trials, busy):
    """A busy giver decodes 32 requests, whose blocks lie all over its chunks."""
    with SimulatedH100() as gpu:
        giver = start(gpu, "giver", budget="16G", step=STEP if busy else 0)
        taker, times, running = start(gpu, "taker"), [], []
        for _ in range(trials):
            refill(giver, "giver", 16 * GiB - 64 * MiB)
            if busy:
                running = [future for future in running if not future.done()]
                running += giver.submit(prompts(32 - len(running), 200, next(_seeds)), 400)
            times.append(first_token_ms(taker))
            kvcached.trim("taker")
        return times


def kept_after_reclaim():
    with SimulatedH100() as gpu:
        giver = start(gpu, "giver", limit="32G")
        refill(giver, "giver", 32 * GiB)
        for limit in ("24G", "16G", "6G", "1G", None):
            (after,) = kvcached.set_limit("giver", limit) if limit else kvcached.trim("giver")
            useful = 100 * (after.cached_bytes + after.live_bytes) / after.used_bytes
            kept = {"Keeps, MiB": [after.used_bytes / MiB], "Cache, % of that": [useful]}
            yield Figure("An engine of 32 GiB, by new limit", limit or "all reclaimed", kept)


def run(options):
    trials, measure = max(1, round(TRIALS * options.scale)), "First token of 1 GiB, ms"

    def row(point, times, target):
        median, p99 = np.percentile(times, [50, 99])
        return Figure(measure, point, {"Median": [median]}, [Check("p99", [p99], at_most=target)])

    yield row("The memory is there already", already_backed(trials), None)
    yield row("From an idle neighbour, both at 16 GiB", between_full_tenants(trials), 50)
    cold = to_a_cold_tenant(trials, busy=False)
    yield row("From an idle neighbour, to a cold engine", cold, 100)
    three_steps_more = round(np.percentile(cold, 99) + 3000 * STEP)
    yield row("The same, from one in 20 ms steps", to_a_cold_tenant(trials, True), three_steps_more)
    yield from kept_after_reclaim()
