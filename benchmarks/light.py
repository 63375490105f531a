"""A light model beside one that came first and has more work than the GPU can do.

Both are Llama-3.1-8B. The figures are the light one's, by the length of its prompts.
"""

from benchmarks.rig import traffic
from benchmarks.rig.contest import (
    PEERS,
    SHORT_STEPS,
    STATIC,
    UNLIMITED,
    Scenario,
    contest,
    p99,
    waits,
)
from benchmarks.rig.models import LLAMA_8B
from benchmarks.rig.report import OURS, Figure, by_column
from kvcached.sizes import GiB

LENGTHS = (256, 1024, 4096, 12288)
LIGHT_RATE, LIGHT_OUTPUT, LIGHT_TOKENS_PER_SECOND = 2.0, 64, 4096
"""Long prompts come less often, so that the model stays light."""
HEAVY_RATE, HEAVY_LENGTH, HEAVY_OUTPUT = 20.0, 2000, 256
HEAD_START, SECONDS = 4.0, 40.0
POOL = 16 * GiB
"""A real GPU must hold it twice over, for two emulated peers."""


def scenario(length, seed, scale):
    rate, seconds = min(LIGHT_RATE, LIGHT_TOKENS_PER_SECOND / length), SECONDS * scale
    head_start = HEAD_START * min(1, 2 * scale)
    heavy = traffic.poisson(HEAVY_RATE, 0, head_start + seconds, f"{seed}/heavy")
    light = traffic.poisson(max(rate, 1 / seconds), head_start, seconds, f"{seed}/light")
    tenants = [
        traffic.unique(heavy, HEAVY_LENGTH, HEAVY_OUTPUT),
        traffic.unique(light, length, LIGHT_OUTPUT),
    ]
    return Scenario(LLAMA_8B, POOL, tenants, {"max_num_seqs": 256}, measured=slice(1, 2))


def run(options):
    lengths, seeds = [int(length) for length in options.sweep(LENGTHS)], options.seeds(3)
    scenarios = [scenario(length, seed, options.scale) for length in lengths for seed in seeds]
    # No prompt comes twice, so a cache is of no use and the peer is best off without one.
    arms = [OURS, PEERS[0], SHORT_STEPS, STATIC, UNLIMITED]
    results = contest(scenarios, arms, options, at_once=5)
    for length in lengths:
        repeats, point = [next(results) for _ in seeds], f"{length} tokens"
        tail = Figure("p99 TTFT, ms", point, by_column(repeats, p99))
        yield tail.compare("Peer ÷", PEERS, OURS, at_least=2)
        mean = by_column(repeats, lambda outcomes: waits(outcomes).mean())
        yield Figure("Mean TTFT, ms", point, mean)
        speed = by_column(repeats, lambda outcomes: outcomes.tokens_per_second)
        yield Figure("Tokens generated a second, by both", point, speed)
