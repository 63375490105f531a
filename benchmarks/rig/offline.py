"""`vllm.LLM` engines that stay up and take turns, so that a busy machine slows all alike."""

import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise

from benchmarks.rig import traffic
from benchmarks.rig.models import SMOL_135M, is_rehearsal, stand_in
from benchmarks.rig.real_engine import write_model
from benchmarks.rig.report import Figure, by_column
from kvcached.sizes import MiB
from tests.support import inline_engine
from tests.support.remote import remote_process

INPUTS = ((1, 32), (8, 32), (1, 960))
"""Requests at once, and the tokens in each prompt."""
STEPS = 16


@dataclass
class Contender:
    model: str
    options: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    prepare: Callable | None = None


def native(options, **env):
    if options.model:
        return Contender(options.model, env=env)
    dummy = {"load_format": "dummy", "skip_tokenizer_init": True}
    return Contender(str(write_model(stand_in(SMOL_135M))), dummy, env)


def take_turns(contenders, options):
    """Yield each Figure, and whether it is one of decoding."""
    on_cpu = not options.gpu or is_rehearsal()
    with ExitStack() as stack:
        env = inline_engine.INLINE_CPU | {"KVCACHED_CPU": str(on_cpu)}
        env["KVCACHED_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        calls = {
            name: stack.enter_context(remote_process(**env | contender.env))
            for name, contender in contenders.items()
        }
        dtype = "float32" if on_cpu else "bfloat16"
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda name: calls[name](_start, contenders[name], dtype), calls))
        for batch, length in INPUTS:
            rounds = []
            for _ in range(1 + len(options.seeds(5))):
                arrivals = traffic.unique([0] * batch, max(1, int(length * options.scale)), STEPS)
                rounds.append({name: call(_generate, arrivals) for name, call in calls.items()})
            point = f"{options.model or SMOL_135M.name}, {batch} x {length} tokens"
            for index, measure in enumerate(["First token, ms", "Decode step, ms"]):
                samples = by_column(rounds[1:], lambda times, index=index: times[index])
                yield Figure(measure, point.rpartition("/")[2], samples), index == 1
        for call in calls.values():
            call(inline_engine.stop)


def _start(contender, dtype):
    if contender.prepare:
        contender.prepare()
    sizes = {"max_model_len": 1024, "kv_cache_memory_bytes": 512 * MiB}
    options = sizes | {"dtype": dtype, "gpu_memory_utilization": 0.3} | contender.options
    inline_engine.start(contender.model, **options)


def _generate(arrivals):
    """Milliseconds to the first token, and for the median decode step."""
    from vllm import SamplingParams

    engine, times = inline_engine.llm().llm_engine, []
    # Two steps at either end are left out: prefill, and the filling and draining of the queue.
    params = SamplingParams(temperature=0, max_tokens=STEPS + 4, ignore_eos=True, detokenize=False)
    prompts, began = [arrival.tokens() for arrival in arrivals], time.perf_counter()
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
    while engine.has_unfinished_requests():
        times += [time.perf_counter() for output in engine.step() if output.request_id == "0"]
    gaps = [later - earlier for earlier, later in pairwise(times[1:-2])]
    return 1000 * (times[0] - began), 1000 * statistics.median(gaps)
