"""The peer's headline workload: three Llama-3.1-8B, each ramping up to a peak and back in turn.

A ramp climbs by one request a second, each second, and starts are 2.25 times the peak apart. That
was sized for an A100. An H100 is about three times as fast, so the same ramps also run at three
times the rate: those are the peaks above 30.
"""

from benchmarks.rig import traffic
from benchmarks.rig.contest import (
    PEERS,
    STATIC,
    THREE_LLAMAS,
    UNLIMITED,
    Scenario,
    contest,
    p99,
    peak_tokens,
    waits,
)
from benchmarks.rig.models import LLAMA_8B
from benchmarks.rig.report import OURS, Figure, by_column

PEAKS = (12, 14, 15, 16, 17, 18, 20)
FASTER = 3
TOKENS = 256
OPTIONS = {"max_model_len": 1024, "enable_prefix_caching": False}
# With prefix caching off, the peer's three settings are one.
BASELINES = [STATIC, PEERS[0]]


def scenario(peak, seed, scale):
    rise = scale * (peak / FASTER if peak > 30 else peak)
    tenants = [
        traffic.triangle(peak, 2.25 * rise * seat, 2 * rise, f"{seed}/{seat}") for seat in range(3)
    ]
    arrivals = [traffic.unique(times, TOKENS, TOKENS) for times in tenants]
    return Scenario(LLAMA_8B, THREE_LLAMAS, arrivals, OPTIONS)


def _demand(outcomes):
    spans = [(o.arrival.at, o.finished_at, o.arrival.length, o.generated) for o in outcomes]
    return peak_tokens(spans) * LLAMA_8B.shape.token_bytes


def run(options):
    peaks, seeds = options.sweep([*PEAKS, *(FASTER * peak for peak in PEAKS)]), options.seeds(3)
    scenarios = [scenario(peak, seed, options.scale) for peak in peaks for seed in seeds]
    results = contest(scenarios, [OURS, *BASELINES, UNLIMITED], options, at_once=4)
    for peak in peaks:
        repeats, point = [next(results) for _ in seeds], f"{peak:g}/s"
        tail = Figure("p99 TTFT, ms, by peak rate", point, by_column(repeats, p99))
        if UNLIMITED in repeats[0]:
            fits = all(_demand(each[UNLIMITED]) <= THREE_LLAMAS for each in repeats)
            tail.point += "" if fits else ", does not fit"
            tail.compare("÷ unlimited", OURS, UNLIMITED, at_most=1.1 if fits else None)
        yield tail.compare("÷ best baseline", OURS, BASELINES, at_most=1.05)
        mean = by_column(repeats, lambda outcomes: waits(outcomes).mean())
        yield Figure("Mean TTFT, ms, by peak rate", point, mean)
