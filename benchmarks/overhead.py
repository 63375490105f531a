"""One model alone, from cold: 500 random prompts of 512 tokens at once, 128 tokens out of each."""

import statistics
from operator import attrgetter

from benchmarks.rig import traffic
from benchmarks.rig.contest import play, warm_up
from benchmarks.rig.devices import device
from benchmarks.rig.models import QWEN_06B, is_rehearsal, scaled
from benchmarks.rig.report import OURS, Figure, by_column
from kvcached.sizes import GiB

PROMPTS, LENGTH, OUTPUT = (500, 50, 1), 512, 128
OPTIONS = {"max_model_len": 4096, "max_num_seqs": 1024}
MEASURES = ("Tokens generated a second", "Time per token, ms", "Mean TTFT, ms")


def _measure(gpu, engine, count):
    gpu.make_cold(engine)
    (outcomes,) = play([engine], [traffic.unique([0.0] * count, LENGTH, OUTPUT)], whole=True)
    assert all(outcome.generated == OUTPUT for outcome in outcomes)
    decoding = statistics.mean(each.finished_at - each.first_token_at for each in outcomes)
    return (
        count * OUTPUT / max(outcome.finished_at for outcome in outcomes),
        1000 * decoding / (OUTPUT - 1),
        1000 * statistics.mean(outcome.wait for outcome in outcomes),
    )


def _alone(name, options, counts):
    """Stock vLLM takes the whole GPU, so the two engines cannot run side by side."""
    with device(options) as gpu:
        sizing = {}
        if not name and (not options.gpu or is_rehearsal()):
            sizing["kv_cache_memory_bytes"] = scaled(70 * GiB, QWEN_06B)
        engine = gpu.engine(name, QWEN_06B, OPTIONS | sizing)
        start = engine.call(attrgetter("phases", "start_seconds")) if options.gpu else None
        play([engine], [warm_up()], whole=True)
        rounds = {n: [_measure(gpu, engine, n) for _ in options.seeds(5)] for n in counts}
        print(f"  {name or 'stock'}: start {start}; rounds {rounds}", flush=True)
        return start, rounds


def run(options):
    counts = [max(1, round(count * options.scale)) for count in options.sweep(PROMPTS)]
    arms = {"stock": _alone(None, options, counts), OURS: _alone(OURS, options, counts)}
    targets = {"at_least": 0.99}, {"at_most": 1.02}, {}
    for index, (measure, target) in enumerate(zip(MEASURES, targets, strict=True)):
        for count in counts:
            samples = {arm: [r[index] for r in rounds[count]] for arm, (_, rounds) in arms.items()}
            figure = Figure(measure, f"{count} at once", samples)
            yield figure.compare("÷ stock", OURS, "stock", **target)
    if options.gpu:
        yield from _set_up({arm: start for arm, (start, _) in arms.items()})


def _set_up(starts):
    def row(point, seconds, **target):
        figure = Figure("Start-up, ms", point, by_column([starts], lambda x: 1000 * seconds(*x)))
        return figure.compare("÷ stock", OURS, "stock", **target)

    for phase in starts[OURS][0]:
        yield row(f"KV: {phase}", lambda phases, _, phase=phase: phases[phase])
    yield row("KV set-up in all", lambda phases, _: sum(phases.values()), at_most=0.5)
    yield row("The whole engine", lambda _, whole: whole)
