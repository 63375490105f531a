"""What the tests on a real GPU share. Engines run in child processes, so pytest has no context."""

import random

from kvcached.sizes import GiB
from tests.support.remote import remote_process
from tests.support.tiny_models import VOCAB_SIZE

INLINE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
# With several requests in a step, a 16-bit kernel's rounding depends on who they are, and waiting
# for memory changes that. So tokens are compared one request at a time.
ONE_AT_A_TIME = {"max_num_seqs": 1}
OPTIONS = {
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "max_model_len": 2048,
    "kv_cache_memory_bytes": GiB,
}
STOCK = {"gpu_memory_utilization": 0.05}
"""Stock vLLM insists that its share is free, and other tests may be running."""
TOKENS = {"max_tokens": 200, "ignore_eos": True, "detokenize": False}


def prompts(count, length, seed=0):
    rng = random.Random(seed)
    return [
        rng.choices(range(VOCAB_SIZE), k=rng.randrange(length // 2, length)) for _ in range(count)
    ]


def tokens(outputs):
    return [output["tokens"] for output in outputs]


def elastic(ledger, name="model", **env):
    return remote_process(
        ENABLE_KVCACHED="1", KVCACHED_DIR=str(ledger), KVCACHED_IPC_NAME=name, **env
    )
