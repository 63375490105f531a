"""Writes the folder that vLLM loads."""

import json
import pprint
from pathlib import Path
from typing import Any

import torch
from torch import fx

from kvcached.keras_models.cache import GRAPH_FILE
from kvcached.keras_models.config import ARCHITECTURE, TracedKerasConfig
from kvcached.keras_models.convert.preset import Preset
from kvcached.keras_models.convert.simplify import simplify
from kvcached.keras_models.convert.tokenizer import save_tokenizer
from kvcached.keras_models.convert.trace import trace
from kvcached.keras_models.convert.weights import Weights

_HEADER = '''"""A KerasHub backbone, traced. `self` is a TracedKerasForCausalLM."""

from math import inf, nan

import torch
'''


def convert(name: str, dtype: str, folder: Path) -> None:
    preset = Preset(name)
    token_ids = save_tokenizer(preset, folder)
    backbone = preset.backbone(dtype)
    traced, weights = trace(backbone, getattr(torch, dtype)), Weights()
    functions = [
        _source(function, simplify(module, weights))
        for function, module in traced.functions.items()
    ]
    shapes = {name: (weight.shape, weight.dtype) for name, weight in weights.by_name.items()}
    tables = [
        f"ATTENTION = {pprint.pformat(traced.attention)}",
        f"WEIGHTS = {pprint.pformat(shapes)}",
    ]
    (folder / GRAPH_FILE).write_text("\n\n".join([_HEADER, *tables, *functions]) + "\n")
    weights.save(folder)

    layer = traced.attention[0]
    config = {
        "architectures": [ARCHITECTURE],
        "model_type": TracedKerasConfig.model_type,
        "dtype": dtype,
        "vocab_size": backbone.vocabulary_size,
        "hidden_size": backbone.hidden_dim,
        "num_hidden_layers": backbone.num_layers,
        "num_attention_heads": layer["heads"],
        "num_key_value_heads": layer["kv_heads"],
        "head_dim": layer["head_size"],
        "max_position_embeddings": preset.context_length(backbone),
        "checkpoint_bytes": weights.nbytes,
    }
    _write_json(folder / "config.json", config | token_ids)
    _write_json(folder / "generation_config.json", token_ids)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2))


def _source(name: str, graph: fx.Graph) -> str:
    for node in graph.find_nodes(
        op="call_function", target=torch.ops.kvcached_keras.attention.default
    ):
        *tensors, layer = node.args
        with graph.inserting_before(node):
            call = graph.create_node("call_module", f"attention.{layer}", tuple(tensors))
        node.replace_all_uses_with(call)
        graph.erase_node(node)
    source: str = graph.python_code("self").src
    return source.strip().replace("def forward(", f"def {name}(", 1)
