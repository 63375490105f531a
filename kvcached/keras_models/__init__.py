"""KerasHub presets as vLLM models: `vllm serve keras_hub:PRESET`.

A subprocess converts the preset, once, into a folder that vLLM loads like any other model: a traced
graph, its weights and a tokenizer. So no vLLM process needs Keras. This module loads in all of them
and imports the rest only when a preset is named.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

PREFIX = "keras_hub:"


def names_preset(model: object) -> bool:
    return isinstance(model, str) and model.startswith(PREFIX)


def register() -> None:
    """The `vllm.general_plugins` entry point: teach `EngineArgs` the `keras_hub:` prefix."""
    from vllm.engine import arg_utils

    if hasattr(arg_utils.get_model_path, "knows_presets"):
        return
    arg_utils.get_model_path = _leaving_presets_alone(arg_utils.get_model_path)
    # Each of the two is, for some entry point of vLLM, the first to read the model's files.
    for name in ("create_engine_config", "create_model_config"):
        setattr(arg_utils.EngineArgs, name, _converting(getattr(arg_utils.EngineArgs, name)))


def skip_tpu_plugin() -> None:
    """A `vllm.platform_plugins` entry point, as only those run before general plugins load.

    KerasHub's own plugin does nothing without `tpu_inference`. But merely loading it imports Keras
    into every vLLM process, or logs a traceback there if Keras finds no TensorFlow.
    """
    from vllm import plugins

    find = plugins.plugins_to_load
    if hasattr(find, "skips_tpu_plugin") or importlib.util.find_spec("tpu_inference"):
        return

    @functools.wraps(find)
    def plugins_to_load(group: str) -> list[Any]:
        return [entry for entry in find(group) if entry.module != "keras_hub.src.vllm.plugin"]

    vars(plugins_to_load)["skips_tpu_plugin"] = True
    plugins.plugins_to_load = plugins_to_load


def _leaving_presets_alone(find: Callable[..., Any]) -> Callable[..., Any]:
    """In offline mode vLLM looks every model name up in the Hugging Face cache."""

    @functools.wraps(find)
    def get_model_path(model: object, *args: Any, **kwargs: Any) -> Any:
        return model if names_preset(model) else find(model, *args, **kwargs)

    vars(get_model_path)["knows_presets"] = True
    return get_model_path


def _converting(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def create_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        if names_preset(self.model):
            from kvcached.keras_models.arguments import point_at_converted_preset

            point_at_converted_preset(self)
        return create(self, *args, **kwargs)

    return create_config
