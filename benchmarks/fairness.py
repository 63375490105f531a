"""What two saturated engines end up with, by weight and by who came first. Simulated H100."""

import statistics
import threading
import time

from benchmarks.simulation import h100
from kvcached.sizes import GiB
from tests.support.ledger import tenant
from tests.support.simulated import StepTime
from tests.support.simulated.load import prompts
from tests.support.waiting import wait_until

BUDGET = 16 * GiB
STEP = StepTime(0.010, per_token=2e-6)


def saturate(engine, stop):
    """Twice as many tokens in open requests as the whole budget holds."""
    running, seed = [], 0
    while not stop.wait(0.05):
        running = [future for future in running if not future.done()]
        seed += 1
        running += engine.submit(prompts(128 - len(running), range(1000, 3000), seed), 200)


def run(weights):
    with h100() as gpu:
        stop, threads = threading.Event(), []
        for name, weight in zip("ab", weights, strict=True):
            engine = gpu.engine(name, step_time=STEP, budget=BUDGET, weight=weight)
            threads.append(threading.Thread(target=saturate, args=(engine, stop)))
            threads[-1].start()
            wait_until(lambda: tenant("a").used_bytes > 0.95 * BUDGET or len(threads) > 1)
        began, shares = time.monotonic(), [BUDGET * weight / sum(weights) for weight in weights]
        wait_until(lambda: tenant("b").used_bytes > 0.9 * shares[1])
        settled, samples = time.monotonic() - began, []
        for _ in range(100):
            samples.append([tenant(name).used_bytes for name in "ab"])
            time.sleep(0.1)
        stop.set()
        for thread in threads:
            thread.join()
    means = map(statistics.mean, zip(*samples, strict=True))
    first, second = (mean / share for mean, share in zip(means, shares, strict=True))
    print(
        f"weights {weights[0]}:{weights[1]}: first has {first:.1%} of its share, second "
        f"{second:.1%}, reached in {settled:.1f} s",
        flush=True,
    )


if __name__ == "__main__":
    for pair in ((1, 1), (3, 1), (1, 3)):
        run(pair)
