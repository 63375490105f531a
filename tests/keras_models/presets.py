"""Tiny seeded presets, and what KerasHub makes of them. These run in the Keras process."""

import functools
import io
import json
from importlib.resources import files
from pathlib import Path
from unittest import mock

VOCAB_SIZE = 400
WINDOW = 8

_TEXT = [
    "the quick brown fox jumps over the lazy dog",
    "the earth is round and the sky is blue, it's 12 o'clock",
    "pack my box with five dozen liquor jugs:  red  or  green",
    "user assistant model system Hello there, how are you today?",
] * 5
_LLAMA_PIECES = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
_GEMMA_PIECES = _LLAMA_PIECES | {
    "add_dummy_prefix": False,
    "pad_id": 0,
    "eos_id": 1,
    "bos_id": 2,
    "unk_id": 3,
    "eos_piece": "<eos>",
    "bos_piece": "<bos>",
    "user_defined_symbols": [
        *("<img>", "<start_of_image>", "<end_of_image>"),
        *("<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "▁▁", "▁▁▁"),
    ],
}
_CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_LLAMA3 = [
    f"<|{name}|>"
    for name in ("begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eot_id")
]

_BASE = {"vocabulary_size": VOCAB_SIZE, "num_layers": 2, "hidden_dim": 128, "intermediate_dim": 256}
_LEARNED = _BASE | {"num_heads": 2, "max_sequence_length": 256}
_ROTARY = _BASE | {"num_query_heads": 2, "num_key_value_heads": 1}
_WINDOWED = {"use_sliding_window_attention": True, "sliding_window_size": WINDOW}
_GEMMA = _ROTARY | {"head_dim": 64}
_GEMMA2 = _GEMMA | _WINDOWED | {"use_post_ffw_norm": True, "use_post_attention_norm": True}
_GEMMA3 = _GEMMA2 | {"image_size": None, "global_rope_scaling_factor": 8.0}
_STRETCHED = {
    "rope_frequency_adjustment_factor": 8.0,
    "rope_low_freq_factor": 1.0,
    "rope_high_freq_factor": 4.0,
    "rope_pretraining_sequence_length": 32,
}
_CAPPED = {"attention_logit_soft_cap": 5.0, "final_logit_soft_cap": 8.0}

# name: (family, backbone arguments, SentencePiece's file or options, or BPE's special tokens)
_PRESETS = {
    "gpt2": ("GPT2", _LEARNED, ["<|endoftext|>"]),
    "opt": ("OPT", _LEARNED, ["<pad>", "</s>"]),
    "llama": ("Llama", _ROTARY, _LLAMA_PIECES),
    "llama3": ("Llama3", _ROTARY | _STRETCHED | {"tie_word_embeddings": True}, _LLAMA3),
    "gemma": ("Gemma", _GEMMA, _GEMMA_PIECES),
    "gemma2": (
        "Gemma",
        _GEMMA2 | _CAPPED | {"head_dim": 128, "query_head_dim_normalize": False},
        _GEMMA_PIECES,
    ),
    "gemma3": ("Gemma3", _GEMMA3 | {"num_layers": 6}, _GEMMA_PIECES),
    "gemma3_vision": ("Gemma3", _GEMMA3 | {"image_size": 16}, _GEMMA_PIECES),
    "qwen2": ("Qwen", _ROTARY | _WINDOWED, _CHATML),
    "qwen3": ("Qwen3", _ROTARY | {"head_dim": 64}, [*_CHATML, "<think>"]),
    "mistral": ("Mistral", _ROTARY | {"sliding_window": WINDOW}, _LLAMA_PIECES),
    # Mistral's real tokenizer, which comes with one of vLLM's dependencies.
    "mistral_v3": ("Mistral", _ROTARY, "mistral_instruct_tokenizer_240323.model.v3"),
    "unigram": ("Llama", _ROTARY, {"model_type": "unigram"}),
    "embedder": ("Gemma3", _GEMMA3 | {"use_bidirectional_attention": True}, _GEMMA_PIECES),
    "gpt_oss": ("GptOss", _ROTARY | {"num_experts": 2}, ["<|endoftext|>", "<|startoftext|>"]),
}


def _vocabulary(options):
    if isinstance(options, str):
        return {"proto": (files("mistral_common") / "data" / options).read_bytes()}
    if isinstance(options, dict):
        from sentencepiece import SentencePieceTrainer

        proto = io.BytesIO()
        SentencePieceTrainer.train(
            sentence_iterator=iter(_TEXT),
            model_writer=proto,
            vocab_size=VOCAB_SIZE,
            hard_vocab_limit=False,
            byte_fallback=True,
            minloglevel=2,
            **{"model_type": "bpe", **options},
        )
        return {"proto": proto.getvalue()}
    from tokenizers import ByteLevelBPETokenizer

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(_TEXT, VOCAB_SIZE, special_tokens=options, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    merges = [" ".join(pair) for pair in model["merges"]]
    return {"vocabulary": model["vocab"], "merges": merges, "unsplittable_tokens": options}


def _randomize(weights, seed):
    """Small embeddings and large kernels, so that the output depends on the whole context."""
    import numpy as np

    rng = np.random.default_rng(seed)
    for weight in weights:
        noise = rng.normal(size=weight.shape).astype("float32")
        if len(weight.shape) == 1:
            weight.assign(weight.numpy() + 0.1 * noise)
        else:
            weight.assign(noise * (0.03 if "embeddings" in weight.name else 0.12))


_models = {}


def save(name, folder, seed=0, **changes):
    """Save the preset `name`, or `name+lora`, `name+int8` or `name+int4`, and return its path."""
    import keras_hub

    base, _, variant = name.partition("+")
    family, options, vocabulary = _PRESETS[base]
    if base == "gemma3_vision":
        sizes = {"num_heads": 2, "hidden_dim": 8, "intermediate_dim": 8, "num_layers": 1}
        changes["vision_encoder"] = keras_hub.models.Gemma3VisionEncoder(
            image_size=16, patch_size=4, pool_size=2, output_dim=128, **sizes
        )
    backbone = getattr(keras_hub.models, f"{family}Backbone")(**options | changes)
    _randomize(backbone.weights, seed)
    if variant == "lora":
        backbone.enable_lora(rank=4)
        _randomize(backbone.trainable_weights, seed + 1)
    task = getattr(keras_hub.models, f"{family}CausalLM")(backbone=backbone, preprocessor=None)
    if variant.startswith("int"):
        task.quantize(variant)
    path = str(Path(folder) / name)
    task.save_to_preset(path)
    tokenizer = getattr(keras_hub.tokenizers, f"{family}Tokenizer")(**_vocabulary(vocabulary))
    tokenizer.save_to_preset(path)
    # The reference is the model as it was trained, so that a fault in loading shows as well.
    # But Keras's own reloading changes an int4 model: its head starts to quantize its input.
    _models[path] = None if variant == "int4" else task
    return path


def convert(preset, dtype="float32"):
    """Fill the cache from this process, which spares each preset its own import of Keras."""
    from kvcached.keras_models import cache
    from kvcached.keras_models.convert import folder

    return cache.converted(preset, dtype, folder.convert)


@functools.cache
def convert_tokenizer(name, folder):
    """The tokenizer alone, which spares the time that tracing takes."""
    from kvcached.keras_models.convert.preset import Preset
    from kvcached.keras_models.convert.tokenizer import save_tokenizer

    preset = save(name, folder, num_layers=1)
    (converted := Path(folder) / f"{name}-tokenizer").mkdir()
    save_tokenizer(Preset(preset), converted)
    return preset, converted


def model(preset):
    import keras_hub

    return _models.get(preset) or keras_hub.models.CausalLM.from_preset(preset, preprocessor=None)


def reference(preset, prompts, count):
    """For each prompt, `generate()`'s greedy tokens and the log-probabilities at each of them."""
    import keras_hub
    import torch

    task = model(preset)
    task.compile(sampler="greedy")
    results = []
    # Qwen's fused attention forgets the sliding window.
    unfused = "keras_hub.src.models.qwen.qwen_attention.fused_attention_op_available"
    with torch.no_grad(), mock.patch(unfused, lambda: False):
        for prompt in prompts:
            ids = torch.tensor([prompt + [0] * count], dtype=torch.int32)
            mask = torch.arange(ids.shape[1])[None] < len(prompt)
            inputs = {"token_ids": ids, "padding_mask": mask}
            if isinstance(task, keras_hub.models.Gemma3CausalLM):
                inputs["images"] = torch.zeros(1, 0, 16, 16, 3)
            ids = torch.as_tensor(task.generate(inputs, stop_token_ids=None)["token_ids"])
            logits = _logits(task, ids)[0, len(prompt) - 1 : -1]
            results.append((ids[0, len(prompt) :].tolist(), logits.log_softmax(-1).numpy()))
    return results


def _logits(task, ids):
    import torch

    inputs = {"token_ids": ids, "padding_mask": torch.ones_like(ids)}
    if getattr(task.backbone, "vision_encoder", None) is not None:
        inputs["images"] = torch.zeros(1, 0, 16, 16, 3)
        inputs["vision_indices"] = torch.zeros(1, 0, dtype=torch.int32)
        inputs["vision_mask"] = torch.zeros_like(ids)
    return task(inputs)


@functools.cache
def _tokenizer(preset):
    import keras_hub

    return keras_hub.tokenizers.Tokenizer.from_preset(preset)


def tokenize(preset, texts):
    """The ids that `generate()` starts from: the start token, if any, and the text's."""
    tokenizer = _tokenizer(preset)
    start = [] if tokenizer.start_token_id is None else [tokenizer.start_token_id]
    return [start + [int(token) for token in tokenizer.tokenize(text)] for text in texts]


def detokenize(preset, ids):
    return _tokenizer(preset).detokenize(ids)


def convert_from_kaggle(name, folder):
    """Convert `name` with a stand-in for Kaggle that serves `folder`. Return the handles asked."""
    handles = set()

    def model_download(handle, path):
        handles.add(handle)
        if not (Path(folder) / path).exists():
            raise ValueError(f"{path} is not present in the model files")
        return str(Path(folder) / path)

    with mock.patch("kagglehub.model_download", model_download):
        return convert(name), handles


def convert_without_route(preset):
    """Convert as if a release of KerasHub had dropped the family's attention route."""
    with mock.patch("keras_hub.src.models.llama.llama_attention.get_vllm_context", lambda: None):
        convert(preset)
