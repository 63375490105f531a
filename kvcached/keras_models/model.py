"""The vLLM model that runs a converted preset's graph."""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from kvcached.keras_models import cache


def import_graph(folder: Path) -> ModuleType:
    """Import the Python module that the converter wrote into `folder`."""
    if not folder.resolve().is_relative_to(cache.root()):
        raise ValueError(
            f"{folder} holds code and is not under {cache.root()}, so it is not run. "
            "Name the preset itself: keras_hub:PRESET."
        )
    name = f"kvcached_keras_graph_{folder.name}"
    spec = importlib.util.spec_from_file_location(name, folder / cache.GRAPH_FILE)
    assert spec is not None and spec.loader is not None
    # Dynamo finds a function's globals by its module's name.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0})
class TracedKerasForCausalLM(nn.Module):
    """Holds what the graph's functions refer to: `weights` and `attention`."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.graph = import_graph(Path(vllm_config.model_config.model))
        self.weights = nn.Module()
        for name, (shape, dtype) in self.graph.WEIGHTS.items():
            weight = nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)
            self.weights.register_parameter(name, weight)

        self.attention = nn.ModuleList()
        for index, layer in enumerate(self.graph.ATTENTION):
            # A window that no request can outgrow would only cost a separate KV cache group.
            is_windowed = 0 < (layer["window"] or 0) < vllm_config.model_config.max_model_len
            attention = Attention(
                num_heads=layer["heads"],
                head_size=layer["head_size"],
                scale=layer["scale"],
                num_kv_heads=layer["kv_heads"],
                cache_config=vllm_config.cache_config,
                logits_soft_cap=layer["soft_cap"],
                per_layer_sliding_window=layer["window"] if is_windowed else None,
                prefix=f"{prefix or 'model'}.layers.{index}.attn",
            )
            self.attention.append(attention)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.graph.embed(self, input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: None = None,
    ) -> Tensor:
        return self.graph.backbone(self, input_ids, positions)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.graph.logits(self, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        loaded = set()
        for name, tensor in weights:
            default_weight_loader(self.weights.get_parameter(name), tensor)
            loaded.add(f"weights.{name}")
        return loaded
