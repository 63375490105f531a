"""Tiny seeded models and adapters for vLLM's features, made with no network."""

import json
from pathlib import Path

import numpy as np

from tests.support.tiny_models import COMMON, VOCAB_SIZE, WINDOW

AUDIO_POSITIONS = 100
"""The encoder positions of Whisper: 50 to a second."""
LORA_RANK = 8
_HERTZ = 16_000

_SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
DECODER = COMMON | _SMALL


def byte_tokenizer(*special):
    """Bytes, then the end token, then `special`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", *special])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def with_tokenizer(model: Path) -> Path:
    byte_tokenizer().save_pretrained(model)
    return model


def save_seeded(class_name, config, folder):
    import torch
    import transformers

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = getattr(transformers, class_name)(config)
        for name, weight in model.named_parameters():
            # So that attention is sharp, and what it gathers outweighs the current token.
            if weight.ndim > 1:
                weight.normal_(std=0.01 if "embed_tokens" in name else 0.15)
    model.save_pretrained(folder)
    return folder


def wide_llama(folder: Path) -> Path:
    """Even a GPU's smallest chunk holds only 512 of its tokens."""
    from transformers import LlamaConfig

    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    return save_seeded("LlamaForCausalLM", LlamaConfig(**DECODER | heads), folder / "wide")


def idefics3(folder: Path) -> Path:
    """A Llama that reads images, 36 tokens to each."""
    from transformers import Idefics3Config, Idefics3ImageProcessor, Idefics3Processor

    folder, size = folder / "idefics3", {"longest_edge": 96}
    images = Idefics3ImageProcessor(size=size, max_image_size=size, do_image_splitting=False)
    tokenizer = byte_tokenizer("<image>", "<fake_token_around_image>", "<global-img>")
    Idefics3Processor(images, tokenizer, image_seq_len=36).save_pretrained(folder)
    config = Idefics3Config(
        vision_config=_SMALL | {"image_size": 96, "patch_size": 8, "num_attention_heads": 2},
        text_config=DECODER | {"model_type": "llama"},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=None,
    )
    return save_seeded("Idefics3ForConditionalGeneration", config, folder)


def whisper(folder: Path) -> Path:
    from transformers import (
        WhisperConfig,
        WhisperFeatureExtractor,
        WhisperProcessor,
        WhisperTokenizer,
    )

    folder /= "whisper"
    tokenizer = WhisperTokenizer(vocab=byte_tokenizer().get_vocab(), merges=[])
    tokenizer.add_special_tokens(
        {"additional_special_tokens": ["<|startoftranscript|>", "<|en|>", "<|notimestamps|>"]}
    )
    features = WhisperFeatureExtractor(chunk_length=AUDIO_POSITIONS // 50)
    WhisperProcessor(features, tokenizer).save_pretrained(folder)
    halves = {"layers": 2, "attention_heads": 2, "ffn_dim": 128}
    config = WhisperConfig(
        vocab_size=VOCAB_SIZE,
        d_model=128,
        max_source_positions=AUDIO_POSITIONS,
        max_target_positions=128,
        decoder_start_token_id=tokenizer.convert_tokens_to_ids("<|startoftranscript|>"),
        begin_suppress_tokens=None,
        **{f"{name}_token_id": tokenizer.eos_token_id for name in ("bos", "eos", "pad")},
        **{f"{half}coder_{key}": n for half in ("en", "de") for key, n in halves.items()},
    )
    return save_seeded("WhisperForConditionalGeneration", config, folder)


def sound(seed: int):
    """Two seconds of a chord."""
    pitches = np.random.default_rng(seed).uniform(100, 6000, size=(12, 1))
    waves = np.sin(2 * np.pi * pitches * np.arange(2 * _HERTZ) / _HERTZ)
    return waves.mean(0).astype(np.float32)


def whisper_prompt(start_token: int, seed: int):
    return {
        "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound(seed), _HERTZ)}},
        "decoder_prompt": {"prompt_token_ids": [start_token]},
    }


def bert(folder: Path) -> Path:
    from transformers import BertConfig

    config = BertConfig(vocab_size=VOCAB_SIZE, num_attention_heads=2, **_SMALL)
    return with_tokenizer(save_seeded("BertModel", config, folder / "bert"))


def llama4(folder: Path) -> Path:
    """Three layers of chunked local attention and a full one. No experts."""
    from transformers import Llama4TextConfig

    config = Llama4TextConfig(
        **DECODER | {"num_hidden_layers": 4},
        intermediate_size_mlp=128,
        attention_chunk_size=2 * WINDOW,
        moe_layers=[],
        interleave_moe_layer_step=5,
    )
    return save_seeded("Llama4ForCausalLM", config, folder / "llama4")


def lora(model: Path, seed: int) -> Path:
    """An adapter for the keys and values of a Llama, so that it changes what the cache holds."""
    import torch
    from safetensors.torch import load_file, save_file

    folder, targets = model.with_name(f"lora{seed}"), ["k_proj", "v_proj"]
    folder.mkdir(exist_ok=True)
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, weight in sorted(load_file(model / "model.safetensors").items()):
        if (layer := name.removesuffix(".weight")).endswith(tuple(targets)):
            rows, columns = weight.shape
            for half, shape in (("A", (LORA_RANK, columns)), ("B", (rows, LORA_RANK))):
                values = 0.2 * torch.randn(shape, generator=generator)
                tensors[f"base_model.model.{layer}.lora_{half}.weight"] = values
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": LORA_RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": targets}))
    return folder
