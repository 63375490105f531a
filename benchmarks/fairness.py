"""What two saturated engines end up with, by weight. The first has all when the second comes."""

import statistics
import time

from benchmarks.rig import player, traffic
from benchmarks.rig.devices import SimulatedH100
from benchmarks.rig.models import LLAMA_8B
from benchmarks.rig.report import Check, Figure, by_column
from kvcached.sizes import GiB
from tests.support.ledger import tenant
from tests.support.simulated import StepTime
from tests.support.waiting import wait_until

BUDGET = 16 * GiB
STEP = StepTime(0.005, per_token=1e-6)


def _saturate(engine):
    """A backlog that outlasts the run."""
    backlog = [traffic.unique([0], 1000 + 37 * index % 2000, 200)[0] for index in range(800)]
    engine.call(player.load, backlog)
    engine.call(player.begin, time.monotonic())
    return time.monotonic()


def _once(weights, seconds):
    shares = [BUDGET * weight / sum(weights) for weight in weights]
    settings = {"max_num_seqs": 128}
    with SimulatedH100() as gpu:
        first, second = (
            gpu.engine(name, LLAMA_8B, settings, step_time=STEP, budget=BUDGET, weight=weight)
            for name, weight in zip("ab", weights, strict=True)
        )
        _saturate(first)
        wait_until(lambda: tenant("a").used_bytes > 0.95 * BUDGET)
        began = _saturate(second)
        wait_until(lambda: tenant("b").used_bytes > 0.9 * shares[1])
        settled, samples = time.monotonic() - began, []
        for _ in range(max(1, int(10 * seconds))):
            samples.append([tenant(name).used_bytes for name in "ab"])
            time.sleep(0.1)
    means = map(statistics.mean, zip(*samples, strict=True))
    first, second = (100 * mean / share for mean, share in zip(means, shares, strict=True))
    return {"First, % of its share": first, "Second": second, "Second has 90% after, s": settled}


def run(options):
    for weights in ((1, 1), (3, 1), (1, 3)):
        samples = by_column([_once(weights, 10 * options.scale) for _ in options.seeds(3)])
        pairs = zip(samples["First, % of its share"], samples["Second"], strict=True)
        off = Check("Furthest off, %", [max(abs(x - 100) for x in p) for p in pairs], at_most=10)
        yield Figure("Shares, by weights", "{}:{}".format(*weights), samples, [off])
