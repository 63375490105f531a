"""Plays the same traffic against each way of sharing a GPU's KV memory."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from benchmarks.rig import player, traffic
from benchmarks.rig.devices import device
from benchmarks.rig.models import Model, scaled, stand_in
from benchmarks.rig.peer_policy import PeerPolicy
from benchmarks.rig.report import OURS
from kvcached.sizes import GiB
from tests.support.simulated.model import BLOCK_TOKENS

THREE_LLAMAS = 21 * GiB
"""What 80 GiB leave for KV, after three times 15 GiB of weights and 4.5 of working memory."""
PATIENCE = 15.0
"""Seconds after the last arrival at which a run ends, with or without its answers."""

UNLIMITED, STATIC, FITTED = "unlimited memory", "static split", "static split by demand"
PEER_CAPS = {
    "emulated peer, no cache": 0,
    "emulated peer, 16k cache": 16_000,
    "emulated peer, uncapped": None,
}
PEERS = tuple(PEER_CAPS)


@dataclass
class Scenario:
    model: Model
    pool: int
    """KV bytes for all tenants together."""
    tenants: list
    """The arrivals of each."""
    options: dict = field(default_factory=dict)
    measured: slice = field(default_factory=lambda: slice(None))


def play(engines, tenants, measured=slice(None), whole=False):
    """Each engine's outcomes. Ends with the last first token, or if `whole` the last token."""
    return _play_together([(engines, tenants, measured)], whole)[0]


def contest(scenarios, arms, options, at_once):
    """Yield each scenario's outcomes by arm. Up to `at_once` simulated GPUs run side by side.

    Every run has new engines, and starts cold.
    """
    arms = [arm for arm in arms if options.plays(arm)]
    runs = [(scenario, arm) for scenario in scenarios for arm in arms]
    size, done = 1 if options.gpu else options.at_once or at_once, []
    for start in range(0, len(runs), size):
        done += _run_together(runs[start : start + size], options)
        while len(done) >= len(arms):
            yield {arm: done.pop(0) for arm in arms}


def waits(outcomes):
    """Milliseconds to each first token. One that never came counts until the end of the run."""
    return np.array([1000 * outcome.wait for outcome in outcomes])


def p99(outcomes):
    return np.percentile(waits(outcomes), 99)


def peak_tokens(spans):
    """The most tokens held at once, given each request's start, end, prompt and output lengths."""
    start, end, length, output = np.array(spans).T
    return max(
        ((start <= at) * (at < end) * (length + output * (at - start) / (end - start))).sum()
        for at in np.linspace(start.min(), end.max(), 2000)
    )


def _run_together(runs, options):
    with ExitStack() as stack:
        gpus = [stack.enter_context(device(options)) for _ in runs]
        fleets = [_start(gpu, *run) for gpu, run in zip(gpus, runs, strict=True)]
        for engine in chain(*fleets):
            engine.ready()
        everyone = list(chain(*fleets))
        play(everyone, [warm_up()] * len(everyone), whole=True)
        for gpu, engines in zip(gpus, fleets, strict=True):
            for engine in engines:
                gpu.make_cold(engine)
        games = [(e, s.tenants, s.measured) for e, (s, _) in zip(fleets, runs, strict=True)]
        results = [
            list(chain(*outcomes[scenario.measured]))
            for outcomes, (scenario, _) in zip(_play_together(games), runs, strict=True)
        ]
    for (_, arm), outcomes in zip(runs, results, strict=True):
        lost = sum(not outcome.generated for outcome in outcomes)
        print(
            f"  {arm}: {len(outcomes)} requests, {lost} unanswered; TTFT mean "
            f"{waits(outcomes).mean():.1f} ms, p99 {p99(outcomes):.1f} ms",
            flush=True,
        )
    return results


def warm_up():
    """Takes an engine once through all that it compiles or imports on first use."""
    return traffic.unique([0.0], 300, 4) + traffic.unique([0.05] * 4, 300, 4)


def _start(gpu, scenario, arm):
    model, count = stand_in(scenario.model), len(scenario.tenants)
    pool = scaled(scenario.pool, scenario.model)
    if arm == OURS:
        # Stock vLLM too fills the device to the brim.
        return [
            gpu.start(f"tenant{seat}", model, scenario.options, budget=pool, gpu_utilization=0.99)
            for seat in range(count)
        ]
    sizes, policies = [pool] * count, [None] * count
    if arm in PEER_CAPS:
        (board := gpu.folder / "board").write_bytes(bytes(8 * count))
        cap = PEER_CAPS[arm] and PEER_CAPS[arm] // BLOCK_TOKENS
        policies = [
            PeerPolicy(board, seat, pool, model.layers, model.shape.block_bytes, cap)
            for seat in range(count)
        ]
    elif arm == UNLIMITED:
        tokens = [sum(a.length + a.output + BLOCK_TOKENS for a in t) for t in scenario.tenants]
        sizes = [max(pool, each * model.shape.token_bytes) for each in tokens]
    else:
        shares = [_demand(tenant) if arm == FITTED else 1 for tenant in scenario.tenants]
        sizes = [int(pool * share / sum(shares)) for share in shares]
    return [
        gpu.start(None, model, scenario.options | {"kv_cache_memory_bytes": size}, policy)
        for size, policy in zip(sizes, policies, strict=True)
    ]


def _demand(arrivals):
    """With hindsight, at 30 ms for each token."""
    return peak_tokens([(a.at, a.at + 0.03 * a.output, a.length, a.output) for a in arrivals])


def _play_together(games, whole=False):
    for engines, tenants, _ in games:
        for engine, arrivals in zip(engines, tenants, strict=True):
            engine.call(player.load, arrivals)
    start = time.monotonic() + 0.2
    for engine in chain(*(engines for engines, _, _ in games)):
        engine.call(player.begin, start)
    # A moment more, so that the last arrival has reached its engine.
    ends = [start + max(t[-1].at for t in tenants) + 0.1 for _, tenants, _ in games]
    patience, results = 300 if whole else PATIENCE, {}
    while len(results) < len(games):
        time.sleep(0.1)
        for index, (engines, _, measured) in enumerate(games):
            late = time.monotonic() - ends[index]
            if index in results or late < 0:
                continue
            if late > patience or all(e.call(player.is_done, whole) for e in engines[measured]):
                results[index] = [engine.call(player.collect) for engine in engines]
    return [results[index] for index in range(len(games))]
