"""Three Llama-3.1-8B take turns, each serving whole conversations from the Mooncake trace.

A turn replays a random sample of the conversations that have a second request and fit the context,
in the trace's order and with its relative gaps, at a given mean rate. Played that much faster, half
of the requests would arrive while the one before is still being answered, and share its live
blocks. No real conversation does that, so they are put off, unless --overlapping is given.
"""

import random
import statistics
from itertools import chain

from benchmarks.rig import traffic
from benchmarks.rig.contest import (
    ONE_ENGINE,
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
SECONDS_PER_TOKEN = 0.015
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


def paced(arrivals):
    """Put off each request until the one before it in its conversation has had time to finish."""
    free_at, later = {}, []
    for arrival in arrivals:
        at = max(arrival.at, free_at.get(arrival.conversation, 0.0))
        free_at[arrival.conversation] = at + 1 + SECONDS_PER_TOKEN * arrival.output
        later.append(arrival._replace(at=at))
    return sorted(later)


def scenario(conversations, rate, pace, seed, scale):
    count, tenants = max(2, round(REQUESTS * scale)), []
    for seat in range(3):
        arrivals = sample(conversations, count, f"{seed}/{seat}")
        tenants.append(pace(traffic.retimed(arrivals, seat * count / rate, count / rate)))
    return Scenario(LLAMA_8B, THREE_LLAMAS, tenants, OPTIONS)


def _hits(outcomes):
    return 100 * sum(o.cached for o in outcomes) / sum(o.arrival.length for o in outcomes)


def run(options):
    conversations, seeds = traffic.read_conversations(options.mooncake), options.seeds(3)
    pace, name = (list, "overlapping") if options.overlapping else (paced, "paced")
    points = {
        f"{rate:g}/s, {name}": [
            scenario(conversations, rate, pace, s, options.scale) for s in seeds
        ]
        for rate in options.sweep(RATES)
    }
    arms = [OURS, *BASELINES, ONE_ENGINE, UNLIMITED]
    results = contest(list(chain(*points.values())), arms, options, at_once=12)
    for point, scenarios in points.items():
        repeats = [next(results) for _ in seeds]
        for name, measure in {"Mean": lambda outcomes: waits(outcomes).mean(), "p99": p99}.items():
            figure = Figure(f"{name} TTFT, ms", point, by_column(repeats, measure))
            yield figure.compare("Best baseline ÷", BASELINES, OURS, at_least=2)
        ideal = [100 * statistics.mean(map(ideal_hits, each.tenants)) for each in scenarios]
        yield Figure(
            "Prompt tokens hit, %", point, by_column(repeats, _hits) | {"ideal LRU": ideal}
        )
