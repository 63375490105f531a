"""How long a request waits for 1 GiB that a neighbour holds as cache. Simulated H100.

The forward pass of the asking engine takes no time, so its time to first token is the hand-over
plus vLLM's own handling of the request, which the first row shows alone.
"""

import argparse
import itertools
import time

import numpy as np

import kvcached
from benchmarks.simulation import TOKENS_PER_GIB, h100
from kvcached.sizes import GiB, MiB
from tests.support.ledger import tenant
from tests.support.simulated import StepTime
from tests.support.simulated.load import prompts

STEP = 0.020
_seeds = itertools.count()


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
    with h100() as gpu:
        taker = gpu.engine("taker", limit="16G")
        refill(taker, "taker", 16 * GiB)
        return [first_token_ms(taker) for _ in range(trials)]


def between_full_tenants(trials):
    """The taker's own cache is the hotter, so the giver's pays."""
    with h100() as gpu:
        giver = gpu.engine("giver", budget="32G", limit="16G")
        taker = gpu.engine("taker", limit="16G")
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
    with h100() as gpu:
        giver = gpu.engine("giver", budget="16G", step_time=StepTime(STEP if busy else 0))
        taker, times, running = gpu.engine("taker"), [], []
        for _ in range(trials):
            refill(giver, "giver", 16 * GiB - 64 * MiB)
            if busy:
                running = [future for future in running if not future.done()]
                running += giver.submit(prompts(32 - len(running), 200, next(_seeds)), 400)
            times.append(first_token_ms(taker))
            kvcached.trim("taker")
        return times


def kept_after_reclaim():
    with h100() as gpu:
        giver = gpu.engine("giver", limit="32G")
        refill(giver, "giver", 32 * GiB)
        for limit in ("24G", "16G", "6G", "1G"):
            (after,) = kvcached.set_limit("giver", limit)
            print(
                f"limit {limit:>4}: keeps {after.used_bytes / GiB:5.2f} GiB, "
                f"{(after.cached_bytes + after.live_bytes) / after.used_bytes:.1%} of it cache"
            )
        print(f"all reclaimed: keeps {kvcached.trim('giver')[0].used_bytes // MiB} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials, medians = parser.parse_args().trials, {}
    for label, times in {
        "memory already backed": lambda: already_backed(trials),
        "between 16 GiB tenants": lambda: between_full_tenants(trials),
        "to a cold tenant": lambda: to_a_cold_tenant(trials, busy=False),
        "to a cold tenant, giver busy": lambda: to_a_cold_tenant(trials, busy=True),
    }.items():
        medians[label] = median, p99 = np.percentile(times(), [50, 99])
        print(f"{label:30} median {median:6.1f} ms   p99 {p99:6.1f} ms", flush=True)
    extra = (medians["to a cold tenant, giver busy"] - medians["to a cold tenant"]) / (1e3 * STEP)
    print(f"a busy giver adds {extra[0]:.1f} of its steps at the median, {extra[1]:.1f} at p99")
    kept_after_reclaim()


if __name__ == "__main__":
    main()
