"""Requests and when they arrive. Every workload is open loop: no arrival waits for an answer."""

import csv
import itertools
import json
import random
from collections import OrderedDict, defaultdict
from datetime import datetime
from typing import NamedTuple

import numpy as np

from tests.support.simulated.model import BLOCK_TOKENS, VOCABULARY

PART_TOKENS = 512
_unused_parts = itertools.count(1 << 32)


class Arrival(NamedTuple):
    at: float
    """Seconds into the run."""
    length: int
    output: int
    parts: tuple
    """Prompts that begin with the same parts begin with the same tokens. The last is open-ended."""

    @property
    def conversation(self):
        """Every request of the Mooncake trace starts with one shared part, so the second tells."""
        return self.parts[:2]

    def tokens(self):
        sizes = [PART_TOKENS] * (len(self.parts) - 1) + [self.length]
        draws = (
            np.random.default_rng(part).integers(VOCABULARY, size=size)
            for part, size in zip(self.parts, sizes, strict=True)
        )
        return np.concatenate(list(draws))[: self.length].tolist()


def unique(times, length, output):
    """Random prompts, which share no prefix."""
    return [Arrival(at, length, output, (next(_unused_parts),)) for at in times]


def poisson(rate, start, seconds, seed):
    rng = random.Random(seed)
    return sorted(start + seconds * rng.random() for _ in range(round(rate * seconds)))


def triangle(peak, start, seconds, seed):
    """Poisson arrivals whose rate rises evenly from 0 to `peak` and falls back."""
    rng = random.Random(seed)
    count = round(peak * seconds / 2)
    return sorted(rng.triangular(start, start + seconds) for _ in range(count))


def retimed(arrivals, start, seconds):
    """The same order and relative gaps, within another span of time."""
    first, span = arrivals[0].at, (arrivals[-1].at - arrivals[0].at) or 1
    return [each._replace(at=start + (each.at - first) * seconds / span) for each in arrivals]


def read_azure(path):
    """The Azure LLM inference trace of 2023 (Azure/AzurePublicDataset, CC BY 4.0)."""
    with path.open() as file:
        rows = list(csv.DictReader(file))
    times = [datetime.fromisoformat(row["TIMESTAMP"]).timestamp() for row in rows]
    return [
        unique([at - times[0]], int(row["ContextTokens"]), max(1, int(row["GeneratedTokens"])))[0]
        for at, row in zip(times, rows, strict=True)
    ]


def read_conversations(path):
    """The Mooncake conversation trace (kvcache-ai/Mooncake, Apache-2.0), one list for each."""
    conversations = defaultdict(list)
    for row in map(json.loads, path.read_text().splitlines()):
        parts = tuple(row["hash_ids"])
        arrival = Arrival(row["timestamp"] / 1000, row["input_length"], row["output_length"], parts)
        conversations[arrival.conversation].append(arrival)
    return [conversations[key] for key in sorted(conversations)]


class IdealCache:
    """Least recently used blocks go first, and a request takes room only as it arrives."""

    def __init__(self):
        self._blocks = OrderedDict()

    def serve(self, arrival, capacity):
        """Tokens hit, with `capacity` blocks for the cache and this request together."""
        self._evict(capacity)
        keys = [
            (arrival.parts[min(start // PART_TOKENS, len(arrival.parts) - 1)], start)
            for start in range(0, arrival.length - BLOCK_TOKENS + 1, BLOCK_TOKENS)
        ]
        hits = next((index for index, key in enumerate(keys) if key not in self._blocks), len(keys))
        for key in reversed(keys):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        self._evict(capacity)
        return min(hits, (arrival.length - 1) // BLOCK_TOKENS) * BLOCK_TOKENS

    def _evict(self, capacity):
        while len(self._blocks) > capacity:
            self._blocks.popitem(last=False)
