"""The highest request rate at which 99% of first tokens meet a deadline, on the Azure traces.

Each third of a trace is one of three Llama-3.1-8B, played faster and thinned at random to the rate.
The rate that just meets the deadline is interpolated between the two tried on either side of it.
"""

import math
import random
from itertools import pairwise

from benchmarks.rig import traffic
from benchmarks.rig.contest import (
    FITTED,
    ONE_ENGINE,
    PEERS,
    STATIC,
    THREE_LLAMAS,
    UNLIMITED,
    Scenario,
    contest,
    p99,
)
from benchmarks.rig.models import LLAMA_8B
from benchmarks.rig.report import OURS, Figure, by_column

TENANTS, SECONDS, DEADLINE_MS = 3, 100.0, 2000.0
LOADS = (0.15, 0.25, 0.4, 0.55, 0.7, 0.85)
"""The share of the GPU's time that the tokens alone take, by the step model."""


def rate_for(trace, load):
    step = LLAMA_8B.step_time
    seconds = sum(
        step.of(a.length + a.output, a.output * (a.length + a.output / 2)) - step.fixed
        for a in trace
    )
    return load * len(trace) / seconds


def scenario(trace, rate, seed, scale):
    seconds, span = SECONDS * scale, trace[-1].at / TENANTS
    kept = random.Random(seed).sample(trace, min(len(trace), round(rate * seconds)))
    tenants = [[] for _ in range(TENANTS)]
    for arrival in sorted(kept):
        seat = min(int(arrival.at / span), TENANTS - 1)
        tenants[seat].append(arrival._replace(at=(arrival.at / span - seat) * seconds))
    return Scenario(LLAMA_8B, THREE_LLAMAS, list(filter(None, tenants)), {"max_num_seqs": 256})


def highest_rate(rates, tails):
    """0 if even the lowest rate misses the deadline, and the highest if none does."""
    if tails[0] > DEADLINE_MS:
        return 0.0
    for (low, met), (high, tail) in pairwise(zip(rates, tails, strict=True)):
        if tail > DEADLINE_MS:
            return low + (high - low) * math.log(DEADLINE_MS / met) / math.log(tail / met)
    return rates[-1]


def run(options):
    seeds, arms = options.seeds(3), [OURS, STATIC, FITTED, PEERS[0], ONE_ENGINE, UNLIMITED]
    for path in options.azure:
        trace = traffic.read_azure(path)
        rates = [rate_for(trace, load) for load in options.sweep(LOADS)]
        scenarios = [scenario(trace, r, seed, options.scale) for r in rates for seed in seeds]
        results, tails = contest(scenarios, arms, options, at_once=10), []
        for rate in rates:
            tails.append(by_column([next(results) for _ in seeds], p99))
            yield Figure(f"p99 TTFT, ms, {path.stem}", f"{rate:.1f}/s", tails[-1])
        best = {
            arm: [highest_rate(rates, each) for each in zip(*(t[arm] for t in tails), strict=True)]
            for arm in tails[0]
        }
        figure = Figure(f"Requests/s with p99 TTFT within {DEADLINE_MS:g} ms", path.stem, best)
        yield figure.compare("÷ best static", OURS, [STATIC, FITTED], best=max, at_least=2)
