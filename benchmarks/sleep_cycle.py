"""A level-1 sleep of Qwen3-4B and a wake up to the first token, against stock vLLM."""

import time
from operator import methodcaller

from benchmarks.rig.devices import device
from benchmarks.rig.models import QWEN_4B
from benchmarks.rig.report import OURS, Figure, by_column

PROMPT = list(range(1000, 1032))


def _cycle(engine):
    """Milliseconds to sleep, and to wake and answer."""
    began = time.perf_counter()
    engine.call(methodcaller("sleep", 1))
    asleep = time.perf_counter()
    engine.call(methodcaller("wake_up"))
    assert engine.generate([PROMPT], 1)[0].tokens
    return 1000 * (asleep - began), 1000 * (time.perf_counter() - asleep)


def _cycles(name, options):
    """Stock vLLM takes the whole GPU, so the two engines cannot run side by side."""
    settings = {"enable_sleep_mode": True, "sleep_mode_backend": "kvcached" if name else "cumem"}
    with device(options) as gpu:
        engine = gpu.engine(name, QWEN_4B, settings | {"max_model_len": 4096, "max_num_seqs": 32})
        engine.generate([PROMPT], 2)
        return [_cycle(engine) for _ in range(1 + len(options.seeds(5)))]


def run(options):
    pairs = zip(_cycles(None, options), _cycles(OURS, options), strict=True)
    first, *later = ({"stock": stock, OURS: ours} for stock, ours in pairs)
    for point, samples, target in (
        ("The first cycle", by_column([first], sum), None),
        ("Later: sleep", by_column(later, lambda times: times[0]), None),
        ("Later: wake to first token", by_column(later, lambda times: times[1]), None),
        ("Later: the cycle", by_column(later, sum), 0.5),
    ):
        figure = Figure("Sleep and wake, ms", point, samples)
        yield figure.compare("÷ stock", OURS, "stock", at_most=target)
