"""Prefix hits beside a neighbour that comes and goes, against an ideal LRU cache.

The ideal cache has, at each request, all of the budget that the neighbour is not using.
"""

import random
from itertools import chain

import kvcached
from benchmarks.rig import traffic
from benchmarks.rig.devices import SimulatedH100
from benchmarks.rig.models import QWEN_05B
from benchmarks.rig.report import OURS, Figure, by_column
from kvcached.sizes import GiB
from tests.support.ledger import tenant
from tests.support.simulated import StepTime
from tests.support.waiting import wait_until

BUDGETS, CONVERSATIONS, LONGEST = (12, 18, 24), 400, 131_072
PERIOD = 60
"""The neighbour takes half of the budget for every other so many requests."""


def _once(arrivals, budget):
    settings = {"max_model_len": LONGEST, "max_num_seqs": 4, "max_num_batched_tokens": 16384}
    with SimulatedH100() as gpu:
        engine = gpu.engine("model", QWEN_05B, settings, step_time=StepTime(0), budget=budget)
        gpu.driver.load()
        with kvcached.Tenant("neighbour", "cuda:0") as neighbour:
            buffer, ideal = neighbour.buffer(budget), traffic.IdealCache()
            total = ours = best = 0
            for index, arrival in enumerate(arrivals):
                if index % PERIOD == 0 and index:
                    (buffer.commit if index // PERIOD % 2 else buffer.release)(0, budget // 2)
                    wait_until(lambda: tenant("neighbour").used_bytes == neighbour.used_bytes)
                arrival = arrival._replace(length=min(arrival.length, LONGEST - 1))
                (result,) = engine.generate([arrival.tokens()], 1)
                assert result.error is None, result.error
                capacity = (budget - neighbour.used_bytes) // QWEN_05B.shape.block_bytes
                best += ideal.serve(arrival, capacity)
                ours += result.cached
                total += arrival.length
    return {OURS: 100 * ours / total, "ideal LRU": 100 * best / total}


def run(options):
    conversations = traffic.read_conversations(options.mooncake)
    count = min(len(conversations), max(1, round(CONVERSATIONS * options.scale)))
    samples = [random.Random(seed).sample(conversations, count) for seed in options.seeds(3)]
    for size in options.sweep(BUDGETS):
        repeats = [_once(sorted(chain(*sample)), int(size * GiB)) for sample in samples]
        figure = Figure("Prompt tokens hit, %", f"{size:g} GiB", by_column(repeats))
        yield figure.compare("÷ ideal", OURS, "ideal LRU", at_least=0.95)
