"""Local folders with the names of the hub models that vLLM's tests ask for.

The scheduler's tests read only a config, a tokenizer and a processor. Two models also get weights.
"""

from pathlib import Path

from tests.support.feature_models import (
    DECODER,
    byte_tokenizer,
    save_seeded,
    with_tokenizer,
)

_CONFIGS = {
    "facebook/opt-125m": ("opt", "OPTForCausalLM"),
    "facebook/opt-350m": ("opt", "OPTForCausalLM"),
    "Qwen/Qwen1.5-7B": ("qwen2", "Qwen2ForCausalLM"),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": ("qwen3_next", "Qwen3NextForCausalLM"),
}
_RUNNABLE = {
    "Qwen/Qwen3-0.6B": ("qwen3", "Qwen3ForCausalLM", {"max_position_embeddings": 40960}),
    "vllm/tiny-random-LlamaForCausalLM": ("llama", "LlamaForCausalLM", {}),
}
_QWEN_VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def write(root: Path) -> None:
    from transformers import AutoConfig

    for name, (kind, architecture) in _CONFIGS.items():
        config = AutoConfig.for_model(kind, architectures=[architecture])
        config.save_pretrained(root / name)
    for name, (kind, architecture, options) in _RUNNABLE.items():
        config = AutoConfig.for_model(kind, **DECODER | options)
        save_seeded(architecture, config, root / name)
    for name in _CONFIGS | _RUNNABLE:
        with_tokenizer(root / name)
    _llava(root / "llava-hf/llava-1.5-7b-hf")
    _qwen_vl(root / "Qwen/Qwen2.5-VL-3B-Instruct")


def _llava(folder: Path) -> None:
    import transformers as hf

    images = hf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)
    processor = hf.LlavaProcessor(
        images,
        byte_tokenizer("<image>"),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    processor.save_pretrained(folder)
    hf.LlavaConfig(
        architectures=["LlavaForConditionalGeneration"],
        text_config={"model_type": "llama", "max_position_embeddings": 4096},
        image_token_index=processor.image_token_id,
    ).save_pretrained(folder)


def _qwen_vl(folder: Path) -> None:
    import transformers as hf

    images = hf.Qwen2VLImageProcessor(min_pixels=4 * 28 * 28, max_pixels=16384 * 28 * 28)
    tokenizer = byte_tokenizer(*_QWEN_VISION_TOKENS)
    hf.Qwen2_5_VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor()).save_pretrained(folder)
    hf.Qwen2_5_VLConfig(
        architectures=["Qwen2_5_VLForConditionalGeneration"],
        text_config={"max_position_embeddings": 128000},
    ).save_pretrained(folder)
