"""Plays arrivals inside an engine's process, simulated or real. For use with `engine.call`.

Requests are built beforehand, as a front end would build them on another core.
"""

import gc
import itertools
import threading
import time
from dataclasses import dataclass

from benchmarks.rig.traffic import Arrival

_ids = itertools.count()


@dataclass
class Outcome:
    """Times are seconds into the run. What had not happened by its end is given that time."""

    arrival: Arrival
    first_token_at: float | None = None
    finished_at: float | None = None
    generated: int = 0
    cached: int = 0

    @property
    def wait(self):
        return self.first_token_at - self.arrival.at


class _Player:
    """Stands where the engine's output queue would."""

    def __init__(self, core, arrivals):
        from vllm import SamplingParams
        from vllm.v1.request import Request

        self.outputs, self.start, self._core = core.output_queue, 0.0, core
        self.requests, self.outcomes = [], {}
        self.unanswered = self.unfinished = len(arrivals)
        for arrival in arrivals:
            params = SamplingParams(
                temperature=0, max_tokens=arrival.output, ignore_eos=True, detokenize=False
            )
            key, hasher = f"played-{next(_ids)}", core.request_block_hasher
            self.requests.append(Request(key, arrival.tokens(), params, None, block_hasher=hasher))
            self.outcomes[key] = Outcome(arrival)

    def feed(self):
        from vllm.v1.engine import EngineCoreRequestType

        for request in self.requests:
            due = self.start + self.outcomes[request.request_id].arrival.at
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            request.arrival_time = time.time()
            self._core.input_queue.put((EngineCoreRequestType.ADD, (request, 0)))

    def put_nowait(self, item):
        now = time.monotonic() - self.start
        for output in item[1].outputs:
            outcome = self.outcomes[output.request_id]
            if output.prefill_stats:
                outcome.cached = output.prefill_stats.num_cached_tokens
            if output.new_token_ids and not outcome.generated:
                outcome.first_token_at = now
                self.unanswered -= 1
            outcome.generated += len(output.new_token_ids)
            if output.finish_reason is not None:
                outcome.finished_at = now
                self.unfinished -= 1


def load(core, arrivals):
    core.output_queue = _Player(core, arrivals)
    gc.freeze()


def begin(core, start):
    """`start` is a `time.monotonic()`."""
    core.output_queue.start = start
    threading.Thread(target=core.output_queue.feed, daemon=True).start()


def is_done(core, whole):
    return not (core.output_queue.unfinished if whole else core.output_queue.unanswered)


def collect(core):
    """Abort what is left, and return every Outcome. Only after the last arrival."""
    player = core.output_queue
    now = time.monotonic() - player.start
    core.abort_requests([key for key, each in player.outcomes.items() if not each.finished_at])
    core.output_queue = player.outputs
    for outcome in player.outcomes.values():
        outcome.first_token_at = outcome.first_token_at or now
        outcome.finished_at = outcome.finished_at or now
    return list(player.outcomes.values())


def forget_prefixes(core):
    return core.reset_prefix_cache()
