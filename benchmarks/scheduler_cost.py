"""CPU time of vLLM's scheduler per step, from cold, with and without kvcached."""

from benchmarks.rig import step_clock, traffic
from benchmarks.rig.devices import SimulatedH100
from benchmarks.rig.models import QWEN_05B
from benchmarks.rig.report import OURS, Figure
from kvcached.sizes import GiB
from tests.support.simulated import StepTime

RUNNING = (8, 256, 1024)


def run(options):
    for running in map(int, options.sweep(RUNNING)):
        settings = {"max_num_seqs": running, "max_model_len": 1024}
        settings |= {"kv_cache_memory_bytes": 8 * GiB, "max_num_batched_tokens": 16384}
        with SimulatedH100() as gpu:
            engines = {
                name or "stock": gpu.engine(name, QWEN_05B, settings, step_time=StepTime(0.004))
                for name in (None, OURS)
            }
            batches = (traffic.unique([0] * running, 256, 128) for _ in options.seeds(15))
            costs = step_clock.in_turns(engines, batches)
        figure = Figure("Scheduler CPU per step, µs", f"{running:,} running", costs)
        yield figure.compare("÷ stock", OURS, "stock", at_most=1.05)
