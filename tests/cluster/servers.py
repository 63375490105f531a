"""`vllm serve` on a node, with a tiny model."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

from tests.support.tiny_models import VOCAB_SIZE, WINDOW
from tests.support.waiting import wait_until

OPTIONS = {"max_model_len": 512, "max_num_batched_tokens": 128, "max_num_seqs": 8}
ARGS = ["--skip-tokenizer-init", *(f"--{key}={value}" for key, value in OPTIONS.items())]
SAMPLING = {"max_tokens": 16, "ignore_eos": True, "temperature": 0}
ELASTIC = {"ENABLE_KVCACHED": "1", "KVCACHED_CPU": "1", "KVCACHED_IPC_NAME": "model"}


def tiny_prompts():
    rng = random.Random(0)
    stems = [rng.choices(range(VOCAB_SIZE), k=3 * WINDOW) for _ in range(3)]
    return [
        rng.choice(stems) + rng.choices(range(VOCAB_SIZE), k=rng.randrange(1, 200))
        for _ in range(12)
    ]


def request_for(prompt):
    return {"prompt": prompt, "return_token_ids": True, **SAMPLING}


class Server:
    """It ends with its node."""

    def __init__(self, node, model, *args, env=ELASTIC):
        socket = node.ledger.with_suffix(".socket")
        socket.unlink(missing_ok=True)
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *ARGS, *args]
        self.node, self.process = node, node.start(*command, "--uds", socket, **env)
        transport = httpx.HTTPTransport(uds=str(socket))
        self.client = httpx.Client(transport=transport, base_url="http://vllm", timeout=200)

    def ready(self):
        def healthy():
            assert self.process.poll() is None
            with suppress(httpx.TransportError):
                return self.client.get("/health").is_success

        wait_until(healthy, timeout=500)
        return self

    def complete(self, prompt, **headers):
        reply = self.client.post("/v1/completions", json=request_for(prompt), headers=headers)
        return reply.raise_for_status().json()["choices"][0]["token_ids"]

    def tokens(self, **headers):
        with ThreadPoolExecutor(12) as threads:
            return list(threads.map(lambda p: self.complete(p, **headers), tiny_prompts()))
