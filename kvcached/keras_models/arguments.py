"""Turns engine arguments that name a preset into ones that name its converted folder."""

import os
from typing import Any

from vllm.platforms import current_platform

from kvcached.keras_models import PREFIX, cache
from kvcached.keras_models.config import register_architecture

_DTYPES = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
_ONE_DEVICE = "The traced model runs on one device; --data-parallel-size gives it replicas."
_GENERATES = "A preset is served for generation from token ids only."
_FROM_PRESET = "The model is defined by the preset alone; edit the preset instead."
_STAYS_ON_DEVICE = "The traced model keeps all its weights on the device."
_KERAS_QUANTIZES = "Save the preset after `model.quantize('int8')` or `model.quantize('int4')`."
# For each option that the traced model cannot honour: its harmless values, and the way out.
_UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    "tensor_parallel_size": ((1,), _ONE_DEVICE),
    "pipeline_parallel_size": ((1,), _ONE_DEVICE),
    "prefill_context_parallel_size": ((1,), _ONE_DEVICE),
    "decode_context_parallel_size": ((1,), _ONE_DEVICE),
    "enable_lora": ((False,), "Train with Keras's LoRA and save the preset, which merges it."),
    "quantization": ((), _KERAS_QUANTIZES),
    "quantization_config": ((), _KERAS_QUANTIZES),
    "runner": (("auto", "generate"), _GENERATES),
    "convert": (("auto", "none"), _GENERATES),
    "enable_prompt_embeds": ((False,), _GENERATES),
    "model_impl": (("auto", "vllm"), _FROM_PRESET),
    "hf_overrides": (({},), _FROM_PRESET),
    "hf_config_path": ((), _FROM_PRESET),
    "disable_sliding_window": ((False,), _FROM_PRESET),
    "revision": ((), "Download that revision and name its folder."),
    "cpu_offload_gb": ((0,), _STAYS_ON_DEVICE),
    "offload_group_size": ((0,), _STAYS_ON_DEVICE),
}


def point_at_converted_preset(args: Any) -> None:
    """Rewrite `args`, an `EngineArgs`, converting its preset if that has not been done yet."""
    _refuse_unsupported(args)
    name, args.dtype = args.model, resolve_dtype(args.dtype)
    args.model = str(cache.converted(name.removeprefix(PREFIX), args.dtype))
    args.served_model_name = args.served_model_name or name
    if args.tokenizer == name:
        args.tokenizer = args.model
    register_architecture()


def resolve_dtype(requested: object) -> str:
    name = str(requested).removeprefix("torch.").lower()
    if name == "auto":
        is_old_gpu = current_platform.is_cuda() and not current_platform.has_device_capability(80)
        return "float16" if is_old_gpu else "bfloat16"
    if name not in _DTYPES:
        raise ValueError(f"--dtype {name} is not valid: use auto, {', '.join(_DTYPES)}.")
    return _DTYPES[name]


def _refuse_unsupported(args: Any) -> None:
    backend = os.environ.get("KERAS_BACKEND") or "torch"
    if backend != "torch":
        raise ValueError(
            f"KERAS_BACKEND={backend!r} cannot serve {args.model}, because vLLM runs on torch. "
            "Unset it, or set it to 'torch'. Presets saved under any backend load."
        )
    for option, (harmless, way_out) in _UNSUPPORTED.items():
        value = getattr(args, option)
        if value is not None and value not in harmless:
            flag = "--" + option.replace("_", "-")
            raise ValueError(f"{args.model} cannot be served with {flag}={value}. {way_out}")
