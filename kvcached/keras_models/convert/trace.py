"""Traces a backbone, once, into graphs of ATen operators with a symbolic number of tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import torch
from keras_hub.src.vllm.context import vllm_context_scope
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

# Any count above 1 works; torch would take 0 and 1 for constants.
_EXAMPLE_TOKENS = 13


@torch.library.custom_op("kvcached_keras::attention", mutates_args=())
def attention_marker(query: Tensor, key: Tensor, value: Tensor, layer: int) -> Tensor:
    """Marks where a layer attends. vLLM's `Attention` takes its place in the written graph."""
    raise RuntimeError("The attention marker can be traced but not run.")


attention_marker.register_fake(lambda query, key, value, layer: query.new_empty(query.shape))


@dataclass(frozen=True)
class Trace:
    functions: dict[str, fx.GraphModule]
    attention: list[dict[str, Any]]  # What each layer passed to the serving hook, in call order.


def run_backbone(
    backbone: Any, input_ids: Tensor, positions: Tensor, attend: Callable[..., tuple[Any, Tensor]]
) -> Tensor:
    """Run a flat batch of tokens, each as a sequence of one, with `attend` as the serving hook."""
    tokens = input_ids.unsqueeze(1)
    mask = torch.ones_like(tokens)
    with vllm_context_scope(attend, positions, range(backbone.num_layers)):
        if getattr(backbone, "vision_encoder", None) is None:
            return backbone({"token_ids": tokens, "padding_mask": mask}, training=False).squeeze(1)
        # A Gemma 3 that can see demands images, so its text path is walked layer by layer.
        x = backbone.token_embedding(tokens)
        x = x * keras.ops.cast(keras.ops.sqrt(backbone.hidden_dim), x.dtype)
        for layer in backbone.transformer_layers:
            x = layer(x, padding_mask=mask)
        return backbone.layer_norm(x).squeeze(1)


def trace(backbone: Any, dtype: torch.dtype) -> Trace:
    layers: list[dict[str, Any]] = []

    def attend(
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        head_size: int,
        heads: int,
        kv_heads: int,
        sliding_window: int | None = None,
        soft_cap: float | None = None,
    ) -> tuple[int, Tensor]:
        layers.append(
            {
                "heads": int(heads),
                "kv_heads": int(kv_heads),
                "head_size": int(head_size),
                "scale": float(scale),
                "window": int(sliding_window) if sliding_window else None,
                "soft_cap": float(soft_cap) if soft_cap else None,
            }
        )
        return layer, attention_marker(query.to(dtype), key.to(dtype), value.to(dtype), layer)

    ids = torch.zeros(_EXAMPLE_TOKENS, dtype=torch.int32)
    functions = {
        "embed": _trace(lambda input_ids: backbone.token_embedding(input_ids), ids),
        "backbone": _trace(
            lambda input_ids, positions: run_backbone(backbone, input_ids, positions, attend),
            ids,
            torch.arange(_EXAMPLE_TOKENS),
        ),
        "logits": _trace(
            lambda hidden: backbone.token_embedding(hidden, reverse=True),
            torch.zeros(_EXAMPLE_TOKENS, backbone.hidden_dim, dtype=dtype),
        ),
    }
    # A layer that misses the hook raises nothing: each token would attend to itself alone.
    if len(layers) != backbone.num_layers:
        raise ValueError(
            f"only {len(layers)} of the {backbone.num_layers} layers of {type(backbone).__name__} "
            "route their attention to vLLM, so its output would be wrong."
        )
    return Trace(functions, layers)


def _trace(function: Callable[..., Tensor], *examples: Tensor) -> fx.GraphModule:
    with torch.no_grad():
        module = make_fx(
            function, tracing_mode="symbolic", pre_dispatch=True, _allow_non_fake_inputs=True
        )(*examples)
    tokens = next(iter(module.graph.nodes)).meta["val"].shape[0]
    if not isinstance(tokens, torch.SymInt) or not tokens.node.expr.is_symbol:
        raise ValueError("its trace holds for one number of tokens only.")
    return module
