"""CPU time of vLLM's scheduler per step, with and without kvcached. Simulated H100 steps.

Counts `schedule` and `update_from_output` on the engine's thread. Rounds alternate.
"""

import statistics
import time

from benchmarks.simulation import h100
from kvcached.sizes import GiB
from tests.support.simulated import Shape, StepTime
from tests.support.simulated.load import prompts

SHAPE = Shape((None,) * 24, kv_heads=2, head_size=64)
ROUNDS = 15


def start_clock(core):
    core.spent = 0.0

    def timed(method):
        def call(*args):
            began = time.thread_time()
            result = method(*args)
            core.spent += time.thread_time() - began
            return result

        return call

    for name in ("schedule", "update_from_output"):
        setattr(core.scheduler, name, timed(getattr(core.scheduler, name)))


def read_clock(core):
    per_step = core.spent / core.worker.steps
    core.spent, core.worker.steps = 0.0, 0
    return per_step


def main():
    for running in (8, 256, 1024):
        options = {"max_num_seqs": running, "max_model_len": 1024}
        options["kv_cache_memory_bytes"] = 8 * GiB
        with h100() as gpu:
            engines = [gpu.engine(name, SHAPE, StepTime(0.004), options) for name in (None, "a")]
            for engine in engines:
                engine.call(start_clock)
            costs = []
            for seed in range(ROUNDS):
                batch, cost = prompts(running, 256, seed), [0, 0]
                for index in (seed % 2, 1 - seed % 2):
                    engines[index].generate(batch, 128)
                    cost[index] = engines[index].call(read_clock)
                costs.append(cost)
        low, ratio, high = statistics.quantiles(ours / stock for stock, ours in costs)
        stock = statistics.median(stock for stock, _ in costs)
        print(
            f"{running:5} running: stock {1e6 * stock:7.0f} µs a step, kvcached {ratio:.3f}x "
            f"(quartiles {low:.3f} to {high:.3f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
