"""How much memory a worker's weights will take, judged before it has loaded them."""

import math
from typing import Any

from vllm.transformers_utils.config import get_safetensors_params_metadata


def estimate_weight_bytes(config: Any) -> int:
    models = [config.model_config]
    draft = getattr(config.speculative_config, "draft_model_config", None)
    # A drafter that comes in the model's own checkpoint has been counted with it.
    if draft is not None and draft.model and draft.model != config.model_config.model:
        models.append(draft)
    dummy = config.load_config.load_format == "dummy"
    total = sum(
        getattr(model.hf_config, "checkpoint_bytes", 0)
        or (0 if dummy else _from_checkpoint(model))
        or _from_shape(model)
        for model in models
    )
    return total // config.parallel_config.world_size


def _from_checkpoint(model: Any) -> int:
    total = 0
    for tensor in get_safetensors_params_metadata(model.model, revision=model.revision).values():
        if tensor.get("dtype") in ("F32", "F16", "BF16"):
            total += math.prod(tensor["shape"]) * model.dtype.itemsize
        elif "data_offsets" in tensor:
            start, end = tensor["data_offsets"]
            total += end - start
    return total


def _from_shape(model: Any) -> int:
    hidden = model.get_hidden_size()
    layers = model.get_total_num_hidden_layers()
    # Attention and a gated MLP of the usual proportions, and two embeddings.
    return (12 * layers * hidden + 2 * model.get_vocab_size()) * hidden * model.dtype.itemsize
