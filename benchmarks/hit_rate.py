"""Prefix hits beside a neighbour that comes and goes, against an ideal LRU cache. Simulated.

Takes the Mooncake conversation trace (FAST'25, kvcache-ai/Mooncake, Apache-2.0). The ideal cache
has, at each request, all of the budget that the neighbour's requests are not using.
"""

import argparse
import json
import random
import time
from collections import OrderedDict, defaultdict
from pathlib import Path

import kvcached
from benchmarks.simulation import h100
from kvcached.sizes import GiB
from tests.support.ledger import tenant
from tests.support.simulated import Shape
from tests.support.simulated.model import BLOCK_TOKENS, VOCABULARY

HASHED_TOKENS = 512
SMALL_MODEL = Shape((None,) * 24, kv_heads=2, head_size=64)
"""As Qwen2.5-0.5B: 12 KiB to a token."""
LONGEST = 131_072


def whole_conversations(path, count, seed):
    """Every request starts with one shared hash, so the second tells conversations apart."""
    conversations = defaultdict(list)
    for line in path.read_text().splitlines():
        request = json.loads(line)
        conversations[tuple(request["hash_ids"][:2])].append(request)
    chosen = random.Random(seed).sample(sorted(conversations), count)
    requests = [request for key in chosen for request in conversations[key]]
    return sorted(requests, key=lambda request: request["timestamp"])


def tokens_of(request):
    tokens = []
    for part in request["hash_ids"]:
        tokens += [*divmod(part, VOCABULARY), *[1] * (HASHED_TOKENS - 2)]
    return tokens[: min(request["input_length"], LONGEST - 1)]


class IdealCache:
    def __init__(self):
        self._blocks = OrderedDict()

    def serve(self, request, length, capacity):
        """Tokens hit, with `capacity` blocks for the cache and this request together."""
        self._evict(capacity)
        keys = [
            (request["hash_ids"][start // HASHED_TOKENS], start)
            for start in range(0, length - BLOCK_TOKENS + 1, BLOCK_TOKENS)
        ]
        hits = next((index for index, key in enumerate(keys) if key not in self._blocks), len(keys))
        for key in reversed(keys):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        self._evict(capacity)
        return min(hits, (length - 1) // BLOCK_TOKENS) * BLOCK_TOKENS

    def _evict(self, capacity):
        while len(self._blocks) > capacity:
            self._blocks.popitem(last=False)


def run(requests, budget, period):
    """The neighbour takes half of the budget for every other `period` requests."""
    options = {"max_model_len": LONGEST, "max_num_seqs": 4}
    with h100() as gpu:
        engine = gpu.engine("model", SMALL_MODEL, options=options, budget=budget)
        gpu.driver.load()
        with kvcached.Tenant("neighbour", "cuda:0") as neighbour:
            buffer, ideal = neighbour.buffer(budget), IdealCache()
            total = ours = best = 0
            for index, request in enumerate(requests):
                if index % period == 0 and index:
                    (buffer.commit if index // period % 2 else buffer.release)(0, budget // 2)
                    while tenant("neighbour").used_bytes != neighbour.used_bytes:
                        time.sleep(0.01)
                prompt = tokens_of(request)
                (result,) = engine.generate([prompt], 1)
                assert result.error is None, result.error
                capacity = (budget - neighbour.used_bytes) // SMALL_MODEL.block_bytes
                best += ideal.serve(request, len(prompt), capacity)
                ours += result.cached
                total += len(prompt)
    return ours / total, best / total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--conversations", type=int, default=400)
    arguments = parser.parse_args()
    for seed, gibibytes in enumerate([12, 18, 24]):
        requests = whole_conversations(arguments.trace, arguments.conversations, seed)
        ours, ideal = run(requests, gibibytes * GiB, period=60)
        print(
            f"{gibibytes} GiB, {len(requests)} requests: {ours:.1%} of tokens hit, "
            f"ideal {ideal:.1%}, ratio {ours / ideal:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
