"""Three KerasHub models share one device, and one KV budget that any of them could fill.

    python examples/keras_trio.py [PRESET ...]

Each model in turn reads documents until its cache has taken the budget over from the others.
"""

import os
import random
import sys

import torch

import kvcached

PRESETS = [
    "hf://openai-community/gpt2",
    "hf://distilbert/distilgpt2",
    "hf://HuggingFaceTB/SmolLM2-135M-Instruct",
]
ON_GPU = torch.cuda.is_available()
# A GPU maps at least 2 MiB for each layer.
BUDGET_MIB, DOCUMENTS = (1024, 224) if ON_GPU else (64, 14)


def show(names):
    used = {tenant.ipc: tenant.used_bytes >> 20 for tenant in kvcached.tenants()}
    print(f"  KV MiB of {BUDGET_MIB}:", ", ".join(f"{name} {used[name]}" for name in names))


def main(presets):
    os.environ.update(ENABLE_KVCACHED="true", KVCACHED_BUDGET=f"{BUDGET_MIB}M")
    os.environ.setdefault("KVCACHED_CPU", str(not ON_GPU))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    from vllm import LLM, SamplingParams  # vLLM reads the variables above as it is imported.

    models = {}
    for preset in presets:
        name = os.environ["KVCACHED_IPC_NAME"] = preset.rstrip("/").rpartition("/")[2]
        print(f"Starting {preset}")
        models[name] = LLM(f"keras_hub:{preset}", max_model_len=256, max_num_seqs=8)

    greedy = SamplingParams(temperature=0, max_tokens=8)
    for name, model in models.items():
        documents = [
            {"prompt_token_ids": random.choices(range(300), k=240)} for _ in range(DOCUMENTS)
        ]
        model.generate(documents, greedy, use_tqdm=False)
        [answer] = model.generate("The capital of France is", greedy, use_tqdm=False)
        print(f"{name}: {answer.prompt}{answer.outputs[0].text!r}")
        show(models)


if __name__ == "__main__":
    main(sys.argv[1:] or PRESETS)
