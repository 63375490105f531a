"""Three Llama-3.1-8B take turns, each serving whole conversations from the Mooncake trace.

A turn replays a random sample of the conversations that have a second request and fit the context,
in the trace's order and with its relative gaps, at a given mean rate.
"""

import random
import statistics

from benchmarks.rig import traffic
from benchmarks.rig.contest import (
    PEERS,
    STATIC,
    THREE_LLAMAS,
    UNLIMITED,
    Scenario,
    contest,
    p99,
    waits,
)
from benchmarks.rig.models import LLAMA_8B
from benchmarks.rig.report import OURS, Figure, by_column

RATES = (1.0, 1.5, 2.0)
REQUESTS = 60
"""In each turn."""
LEAST_HITS = 0.25
OPTIONS = {"max_model_len": 32768, "max_num_seqs": 64}
BASELINES = [STATIC, *PEERS]


def ideal_hits(arrivals):
    cache, capacity = traffic.IdealCache(), THREE_LLAMAS // LLAMA_8B.shape.block_bytes
    hits = sum(cache.serve(arrival, capacity) for arrival in arrivals)
    return hits / sum(arrival.length for arrival in arrivals)


def sample(conversations, count, seed):
    rng, longest = random.Random(seed), OPTIONS["max_model_len"]
    eligible = [
        each
        for each in conversations
        if len(each) > 1 and all(a.length + a.output <= longest for a in each)
    ]
    for _ in range(100):
        arrivals = []
        for conversation in rng.sample(eligible, len(eligible)):
            if len(arrivals) + len(conversation) <= count:
                arrivals += conversation
        if arrivals and ideal_hits(sorted(arrivals)) >= LEAST_HITS:
            return sorted(arrivals)
    raise SystemExit(f"No {count} requests of this trace hit {LEAST_HITS:.0%} in an ideal cache.")


def scenario(conversations, rate, seed, scale):
    count = max(2, round(REQUESTS * scale))
    tenants = [
        traffic.retimed(
            sample(conversations, count, f"{seed}/{seat}"), seat * count / rate, count / rate
        )
        for seat in range(3)
    ]
    return Scenario(LLAMA_8B, THREE_LLAMAS, tenants, OPTIONS)


def _hits(outcomes):
    return 100 * sum(o.cached for o in outcomes) / sum(o.arrival.length for o in outcomes)


def run(options):
    conversations = traffic.read_conversations(options.mooncake)
    rates, seeds = options.sweep(RATES), options.seeds(3)
    scenarios = [scenario(conversations, r, seed, options.scale) for r in rates for seed in seeds]
    results = contest(scenarios, [OURS, *BASELINES, UNLIMITED], options, at_once=18)
    ideal = [100 * statistics.mean(map(ideal_hits, s.tenants)) for s in scenarios[: len(seeds)]]
    for rate in rates:
        repeats, point = [next(results) for _ in seeds], f"{rate:g} requests/s"
        for name, measure in {"Mean": lambda outcomes: waits(outcomes).mean(), "p99": p99}.items():
            figure = Figure(f"{name} TTFT, ms", point, by_column(repeats, measure))
            yield figure.compare("Best baseline ÷", BASELINES, OURS, at_least=2)
        hits = by_column(repeats, _hits) | {"ideal LRU": ideal}
        yield Figure("Prompt tokens hit, %", point, hits)
