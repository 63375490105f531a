"""A level-1 sleep of Qwen3-4B and a wake up to the first token, against stock vLLM.

With --scale below 1, the model is Qwen3-0.6B.
"""

import time
from operator import methodcaller

from benchmarks.rig.devices import device
from benchmarks.rig.models import QWEN_06B, QWEN_4B
from benchmarks.rig.report import OURS, Figure, by_column

PROMPT = list(range(1000, 1032))


def _cycle(engine):
    """Milliseconds to sleep, and to wake and answer."""
    began = time.perf_counter()
    engine.call(methodcaller("sleep", 1))
    asleep = time.perf_counter()
    engine.call(methodcaller("wake_up"))
    assert engine.generate([PROMPT], 1)[0].tokens
    times = 1000 * (asleep - began), 1000 * (time.perf_counter() - asleep)
    print("  asleep in {:.0f} ms, answered {:.0f} ms later".format(*times), flush=True)
    return times


def _cycles(name, model, options):
    """Stock vLLM takes the whole GPU, so the two engines cannot run side by side."""
    settings = {"enable_sleep_mode": True, "sleep_mode_backend": "kvcached" if name else "cumem"}
    with device(options) as gpu:
        engine = gpu.engine(name, model, settings | {"max_model_len": 4096, "max_num_seqs": 32})
        engine.generate([PROMPT], 2)
        print(f"  {name or 'stock'} has started", flush=True)
        return [_cycle(engine) for _ in range(1 + len(options.seeds(5)))]


def run(options):
    model = QWEN_06B if options.scale < 1 else QWEN_4B
    pairs = zip(_cycles(None, model, options), _cycles(OURS, model, options), strict=True)
    first, *later = ({"stock": stock, OURS: ours} for stock, ours in pairs)
    for point, samples, target in (
        ("The first cycle", by_column([first], sum), None),
        ("Later: sleep", by_column(later, lambda times: times[0]), None),
        ("Later: wake to first token", by_column(later, lambda times: times[1]), None),
        ("Later: the cycle", by_column(later, sum), 0.5),
    ):
        figure = Figure(f"Sleep and wake of {model.name}, ms", point, samples)
        yield figure.compare("÷ stock", OURS, "stock", at_most=target)
