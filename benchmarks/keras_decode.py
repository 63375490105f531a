"""Decode speed of a KerasHub preset on vLLM, against eager Keras and vLLM's native model.

    python benchmarks/keras_decode.py [--model HF_REPO] [--dtype DTYPE]

Three engines hold the same checkpoint and take turns, so that a busy machine slows all alike. Each
figure is the median time of an engine step, and each ratio the median over rounds. On a GPU, the
traced and native models are compiled and captured as usual; eager Keras can be neither.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import pairwise

import torch

BATCHES = (1, 8)
PROMPT_TOKENS = 32
TARGETS = {"CPU": {"eager": 2.0, "native": 0.95}, "GPU": {"eager": 5.0, "native": 0.95}}

_engine = None


def use_eager_keras(preset):
    """Serve the preset by calling its Keras backbone at every step, with the same attention."""
    import keras_hub
    from vllm import ModelRegistry

    from kvcached.keras_models.convert.trace import run_backbone
    from kvcached.keras_models.model import TracedKerasForCausalLM

    class EagerKeras(TracedKerasForCausalLM):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            dtype = str(vllm_config.model_config.dtype).removeprefix("torch.")
            self.backbone = keras_hub.models.Backbone.from_preset(preset, dtype=dtype)

        def load_weights(self, weights):
            self.weights = torch.nn.Module()

        def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
            def attend(layer, query, key, value, *geometry, **options):
                return layer, self.attention[layer](query, key, value)

            return run_backbone(self.backbone, input_ids, positions, attend)

        def compute_logits(self, hidden_states):
            return self.backbone.token_embedding(hidden_states, reverse=True)

    ModelRegistry.register_model("TracedKerasForCausalLM", EagerKeras)


def start(kind, args):
    global _engine
    import vllm

    options = {"compilation_config": {"mode": 3}} if args.compile else {}
    if kind == "eager":
        os.environ["KERAS_BACKEND"] = "torch"
        use_eager_keras(f"hf://{args.model}")
        options = {"enforce_eager": True}
    _engine = vllm.LLM(
        args.model if kind == "native" else f"keras_hub:hf://{args.model}",
        dtype=args.dtype,
        max_model_len=256,
        max_num_seqs=max(BATCHES),
        kv_cache_memory_bytes=512 << 20,
        gpu_memory_utilization=0.3,
        **options,
    ).llm_engine


def decode(batch, steps):
    """Milliseconds per decode step, and the first request's tokens."""
    from vllm import SamplingParams

    # Two steps at either end are left out: prefill, and the filling and draining of the queue.
    params = SamplingParams(temperature=0, max_tokens=steps + 4, ignore_eos=True, detokenize=False)
    for index in range(batch):
        prompt = list(range(1000 + index, 1000 + index + PROMPT_TOKENS))
        _engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
    times, tokens = [], None
    while _engine.has_unfinished_requests():
        for output in _engine.step():
            if output.request_id == "0":
                times.append(time.perf_counter())
                tokens = list(output.outputs[0].token_ids)
    gaps = [later - earlier for earlier, later in pairwise(times[1:-2])]
    return statistics.median(gaps) * 1000, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    device = "GPU" if torch.cuda.is_available() else "CPU"
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16" if device == "GPU" else "float32")
    parser.add_argument("--compile", action="store_true", help="compile on the CPU as well")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=16)
    args = parser.parse_args()
    os.environ.update(
        KVCACHED_CPU=str(device == "CPU"),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_LOGGING_LEVEL="ERROR",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
    )

    with ExitStack() as stack:
        engines = {}
        for kind in ("traced", "eager", "native"):
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            engines[kind] = stack.enter_context(pool)
            pool.submit(start, kind, args).result()
        print(f"{args.model}, {args.dtype}, on the {device}")
        for batch in BATCHES:
            rounds = [
                {k: pool.submit(decode, batch, args.steps).result() for k, pool in engines.items()}
                for _ in range(args.rounds + 1)
            ]
            report(batch, rounds[1:], TARGETS[device])


def report(batch, rounds, targets):
    medians = {kind: statistics.median(x[kind][0] for x in rounds) for kind in rounds[0]}
    print(f"batch {batch}:", ", ".join(f"{kind} {ms:.1f} ms" for kind, ms in medians.items()))
    for kind, target in targets.items():
        ratio = statistics.median(x[kind][0] / x["traced"][0] for x in rounds)
        verdict = "met" if ratio >= target else "MISSED"
        tokens = "same" if rounds[0][kind][1] == rounds[0]["traced"][1] else "different"
        print(f"  {ratio:.2f}x the speed of {kind} (target {target}x: {verdict}), {tokens} tokens")


if __name__ == "__main__":
    main()
