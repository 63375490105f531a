"""Loads the parts of a KerasHub preset, and refuses those that cannot be served."""

import copy
import json
from pathlib import Path
from typing import Any

import keras
import keras_hub
from keras_hub.src.utils import preset_utils

# Backbones whose attention layers call KerasHub's serving hook, and their usual context length:
# a preset states its own only if its positions are learned.
FAMILIES = {
    "GPT2": 1024,
    "OPT": 2048,
    "Llama": 4096,
    "Llama3": 8192,
    "Gemma": 8192,
    "Gemma3": 32768,
    "Qwen": 32768,
    "Qwen3": 32768,
    "Mistral": 32768,
}
STRETCHED_CONTEXT = 131072


class Preset:
    """A preset in Keras's format or in that of transformers."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._loader = preset_utils.get_preset_loader(name)
        self._backbone_class = self._loader.check_backbone_class()
        self.family: str = self._backbone_class.__name__.removesuffix("Backbone")
        if self.family not in FAMILIES:
            raise ValueError(
                f"KerasHub does not route the attention of {self.family} models to vLLM. "
                f"These families work: {', '.join(FAMILIES)}."
            )
        # The backbone's saved arguments; there are none in the format of transformers.
        self._saved: dict[str, Any] = self._loader.config.get("config", {})

    def text(self, file: str) -> str | None:
        try:
            return Path(preset_utils.get_file(self.name, file)).read_text(encoding="utf-8")
        except FileNotFoundError:
            return None

    def json(self, file: str) -> dict[str, Any]:
        return json.loads(self.text(file) or "{}")

    def transformers_json(self, file: str) -> dict[str, Any]:
        return {} if self._saved else self.json(file)

    def backbone(self, dtype: str) -> Any:
        try:
            backbone = self._load_backbone(dtype)
        except ValueError:
            # A saved Llama does not record that its embeddings are tied, and then fails to load.
            if not self.family.startswith("Llama") or not self._saved:
                raise
            backbone = self._load_backbone(dtype, tie_word_embeddings=True)
        for option in ("use_bidirectional_attention", "is_embedding_model"):
            if getattr(backbone, option, False):
                raise ValueError(f"it sets {option}, and only causal language models are served.")
        return backbone

    def _load_backbone(self, dtype: str, **options: Any) -> Any:
        # The saved dtype also says which layers are quantized, so it is edited and not replaced.
        policy = self._saved.get("dtype")
        if isinstance(policy, dict) and policy["class_name"] == "DTypePolicyMap":
            saved = copy.deepcopy(self._loader.config)
            policy = preset_utils.set_dtype_in_config(saved, dtype)["config"]["dtype"]
            modes = {x["config"].get("mode") for x in policy["config"]["policy_map"].values()}
            if "int8" in modes and dtype == "float16":
                raise ValueError("Keras's int8 layers overflow in float16. Use --dtype float32.")
        else:
            policy = dtype
        # Layers that are given no dtype take the global one.
        previous = keras.config.dtype_policy()
        keras.config.set_dtype_policy(dtype)
        try:
            return self._loader.load_backbone(self._backbone_class, True, dtype=policy, **options)
        finally:
            keras.config.set_dtype_policy(previous)

    def tokenizer(self) -> Any:
        try:
            return keras_hub.tokenizers.Tokenizer.from_preset(self.name)
        except FileNotFoundError as error:
            raise ValueError(
                f"it has no tokenizer ({error}) Add one with `tokenizer.save_to_preset(folder)`."
            ) from error

    def adds_start_token(self) -> bool:
        # Read from the file, because Gemma 3's preprocessor cannot be built without TensorFlow.
        preprocessor = self.json("preprocessor.json") if self._saved else {}
        return preprocessor.get("config", {}).get("add_start_token", True)

    def context_length(self, backbone: Any) -> int:
        config = backbone.get_config()
        if learned := config.get("max_sequence_length"):
            return learned
        original = self.transformers_json("config.json")
        if stated := original.get("text_config", original).get("max_position_embeddings"):
            return stated
        # Llama 3.1 and the larger Gemma 3 models stretch their rotary positions.
        factors = ("rope_frequency_adjustment_factor", "global_rope_scaling_factor")
        is_stretched = any((config.get(factor) or 1) > 1 for factor in factors)
        return STRETCHED_CONTEXT if is_stretched else FAMILIES[self.family]
