"""A KerasHub preset on vLLM, against eager Keras and vLLM's own model of the same shape.

Without --model, the preset has the shape of SmolLM2-135M and random weights. On a GPU, the traced
and native models are compiled and captured as usual; eager Keras can be neither.
"""

import os
import tempfile
from functools import partial

from benchmarks.rig.models import SMOL_135M, stand_in
from benchmarks.rig.offline import Contender, native, take_turns
from tests.keras_models import presets
from tests.support.remote import remote_process

TRACED, EAGER, NATIVE = "traced", "eager Keras", "vLLM's own"


def use_eager_keras(preset):
    """Serve the preset by calling its Keras backbone at every step, with the same attention."""
    os.environ["KERAS_BACKEND"] = "torch"
    import keras_hub
    import torch
    from vllm import ModelRegistry

    from kvcached.keras_models.convert.trace import run_backbone
    from kvcached.keras_models.model import TracedKerasForCausalLM

    class EagerKeras(TracedKerasForCausalLM):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            dtype = str(vllm_config.model_config.dtype).removeprefix("torch.")
            self.backbone = keras_hub.models.Backbone.from_preset(preset, dtype=dtype)

        def load_weights(self, weights):
            self.weights = torch.nn.Module()

        def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
            def attend(layer, query, key, value, *geometry, **options):
                return layer, self.attention[layer](query, key, value)

            return run_backbone(self.backbone, input_ids, positions, attend)

        def compute_logits(self, hidden_states):
            return self.backbone.token_embedding(hidden_states, reverse=True)

    ModelRegistry.register_model("TracedKerasForCausalLM", EagerKeras)


def random_preset(folder):
    model = stand_in(SMOL_135M)
    with remote_process(KERAS_BACKEND="torch", KERAS_TORCH_DEVICE="cpu") as call:
        return call(
            presets.save,
            "llama3",
            folder,
            vocabulary_size=model.vocabulary,
            num_layers=model.layers,
            hidden_dim=model.hidden,
            intermediate_dim=model.intermediate,
            num_query_heads=model.heads,
            num_key_value_heads=model.kv_heads,
            tie_word_embeddings=False,
        )


def run(options):
    with tempfile.TemporaryDirectory() as folder:
        preset = f"hf://{options.model}" if options.model else random_preset(folder)
        model, env = f"keras_hub:{preset}", {} if options.model else {"VLLM_CACHE_ROOT": folder}
        contenders = {
            TRACED: Contender(model, env=env),
            EAGER: Contender(model, {"enforce_eager": True}, env, partial(use_eager_keras, preset)),
            NATIVE: native(options),
        }
        for figure, decoding in take_turns(contenders, options):
            faster, as_fast = (5 if options.gpu else 2, 0.95) if decoding else (None, None)
            figure.compare("Eager ÷ traced", EAGER, TRACED, at_least=faster)
            yield figure.compare("Own ÷ traced", NATIVE, TRACED, at_least=as_fast)
