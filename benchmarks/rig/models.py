"""The models that are served, and how long a simulated H100 takes for a step of each."""

from dataclasses import dataclass

from kvcached.switches import switch
from tests.support.simulated import Shape, StepTime

BYTES_PER_SECOND = 2.8e12
"""84% of an H100 SXM's memory bandwidth."""
FLOPS = 650e12
"""66% of its dense bfloat16 rate."""
SECONDS_PER_LAYER = 30e-6
"""The dozen small kernels of a layer, inside a CUDA graph."""


@dataclass(frozen=True)
class Model:
    name: str
    architecture: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool = False

    @property
    def config(self):
        """As transformers reads it."""
        return {
            "architectures": [f"{self.architecture}ForCausalLM"],
            "model_type": self.architecture.lower(),
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 40_960,
            "dtype": "bfloat16",
        }

    @property
    def shape(self):
        embeddings = (2 - self.tied) * self.vocabulary * self.hidden
        weight_bytes = 2 * (self._in_layers + embeddings)
        return Shape((None,) * self.layers, self.kv_heads, self.head_size, weight_bytes)

    @property
    def step_time(self):
        """A step reads the weights once, multiplies each token by them, and reads its KV."""
        read = 2 * (self._in_layers + self.vocabulary * self.hidden) / BYTES_PER_SECOND
        return StepTime(
            fixed=read + self.layers * SECONDS_PER_LAYER,
            per_token=2 * self._in_layers / FLOPS,
            per_context_token=self.shape.token_bytes / BYTES_PER_SECOND,
        )

    @property
    def _in_layers(self):
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.hidden * (attention + 3 * self.intermediate)


LLAMA_8B = Model("Llama-3.1-8B", "Llama", 32, 4096, 14336, 32, 8, 128, 128_256)
QWEN_06B = Model("Qwen3-0.6B", "Qwen3", 28, 1024, 3072, 16, 8, 128, 151_936, tied=True)
QWEN_05B = Model("Qwen2.5-0.5B", "Qwen2", 24, 896, 4864, 14, 2, 64, 151_936, tied=True)
QWEN_4B = Model("Qwen3-4B", "Qwen3", 36, 2560, 9728, 32, 8, 128, 151_936, tied=True)
SMOL_135M = Model("SmolLM2-135M", "Llama", 30, 576, 1536, 9, 3, 64, 49_152, tied=True)
TINY = Model("tiny", "Llama", 2, 64, 64, 1, 1, 64, 32_000, tied=True)


def is_rehearsal():
    """Whether the GPU path runs on the CPU, with a tiny model in place of each of the others."""
    return switch("KVCACHED_CPU")


def stand_in(model):
    return TINY if is_rehearsal() else model


def scaled(size, model):
    """The bytes in which its stand-in keeps as many tokens as `model` does in `size`."""
    return size * stand_in(model).shape.token_bytes // model.shape.token_bytes
