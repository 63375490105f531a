"""A level-1 sleep and a wake up to the first token, against stock vLLM. Needs a GPU.

    python benchmarks/sleep_cycle.py [--model MODEL]

Stock vLLM takes the whole GPU, so the two engines run one after the other, in alternating rounds.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from kvcached.serve.placement import visible_gpus

TARGET = 0.5


def cycles(model, elastic, count):
    """Seconds to sleep, and to wake and answer, for each cycle."""
    os.environ.update(ENABLE_KVCACHED=str(elastic), VLLM_LOGGING_LEVEL="ERROR")
    from vllm import LLM, SamplingParams

    backend = "kvcached" if elastic else "cumem"
    llm = LLM(model, enable_sleep_mode=True, sleep_mode_backend=backend, max_model_len=4096)

    def generate(tokens):
        greedy = SamplingParams(temperature=0, max_tokens=tokens)
        return llm.generate("The capital of France is", greedy, use_tqdm=False)[0].outputs[0].text

    expected, times = generate(16), []
    for _ in range(count):
        began = time.perf_counter()
        llm.sleep(level=1)
        asleep = time.perf_counter()
        llm.wake_up()
        generate(1)
        times.append((asleep - began, time.perf_counter() - asleep))
        assert generate(16) == expected
    llm.llm_engine.engine_core.shutdown()
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="Qwen/Qwen3-4B")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cycles", type=int, default=5, help="in each round, after the first")
    options = parser.parse_args()
    if not visible_gpus():
        sys.exit("This benchmark needs an NVIDIA GPU.")
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    first, later = {"stock": [], "kvcached": []}, {"stock": [], "kvcached": []}
    for name in [*first] * options.rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            run = pool.submit(cycles, options.model, name == "kvcached", 1 + options.cycles)
            first[name].append(sum(run.result()[0]))
            later[name] += run.result()[1:]
    print(f"GPU, {options.model}. Median seconds.")
    total = {name: statistics.median(map(sum, times)) for name, times in later.items()}
    for name, times in later.items():
        sleep, wake = map(statistics.median, zip(*times, strict=True))
        print(
            f"{name:<9} first cycle {statistics.median(first[name]):.3f}; "
            f"then sleep {sleep:.3f}, wake {wake:.3f}, cycle {total[name]:.3f}"
        )
    ratio = total["kvcached"] / total["stock"]
    print(
        f"{ratio:.2f} of stock; the target of {TARGET} is {'met' if ratio <= TARGET else 'missed'}."
    )


if __name__ == "__main__":
    main()
