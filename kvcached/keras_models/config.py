"""The transformers config class of a converted preset."""

import functools
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

ARCHITECTURE = "TracedKerasForCausalLM"


class TracedKerasConfig(PreTrainedConfig):
    model_type = "kvcached_keras"

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Engines and workers receive the config pickled. Registering here, and not in the plugin's
        # entry point, leaves processes that serve other models untouched.
        register_architecture()
        self.__dict__.update(state)


@functools.cache
def register_architecture() -> None:
    from vllm import ModelRegistry

    AutoConfig.register(TracedKerasConfig.model_type, TracedKerasConfig)
    if ARCHITECTURE not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model(ARCHITECTURE, f"{__package__}.model:{ARCHITECTURE}")
