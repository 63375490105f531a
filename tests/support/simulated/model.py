"""The model that a simulated engine serves."""

from dataclasses import dataclass

import numpy as np

VOCABULARY = 32_000
BLOCK_TOKENS = 16


@dataclass(frozen=True)
class Shape:
    """One window per layer, None for full attention. KV is 16-bit."""

    windows: tuple = (None, None)
    kv_heads: int = 2
    head_size: int = 64
    weight_bytes: int = 0
    """Of each rank."""
    stages: tuple | None = None
    """The pipeline stage of each layer."""

    @property
    def token_bytes(self):
        return len(self.windows) * self.kv_heads * self.head_size * 4

    @property
    def block_bytes(self):
        return BLOCK_TOKENS * self.token_bytes


@dataclass(frozen=True)
class StepTime:
    """Seconds that a step keeps the device busy."""

    fixed: float = 0.001
    per_token: float = 0.0
    per_context_token: float = 0.0
    lag: float = 0.0
    """For how long the last rank does not begin each step, while the others run ahead."""

    def of(self, tokens, context_tokens):
        return self.fixed + tokens * self.per_token + context_tokens * self.per_context_token


WIDE = Shape(kv_heads=32, head_size=128)
"""Wide enough for a few requests to fill a GPU's granules."""


def digest(tokens):
    """Changes if any token is wrong or out of place."""
    return int(np.dot(tokens.astype(np.int64) + 1, np.arange(1, len(tokens) + 1)))


def expected_tokens(shape, prompt, count):
    """What an engine answers if every layer's KV cache holds exactly what was written to it."""
    tokens = np.array([*prompt, *[0] * count])
    for end in range(len(prompt), len(tokens)):
        seen = (tokens[max(0, end - (window or end)) : end] for window in shape.windows)
        tokens[end] = sum(map(digest, seen)) % VOCABULARY
    return tokens[len(prompt) :].tolist()
