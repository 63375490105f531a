"""Tiny seeded Hugging Face models, for architectures that have no small public checkpoint."""

from pathlib import Path

VOCAB_SIZE = 512
WINDOW = 32

_SLIDING, _FULL = "sliding_attention", "full_attention"
COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    # With tied embeddings a random model mostly predicts the token that it was given.
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_GEMMA = {"sliding_window": WINDOW, "query_pre_attn_scalar": 64, "tie_word_embeddings": True}
_KINDS = {
    "llama": ("llama", {"num_hidden_layers": 2}),
    "mistral": ("mistral", {"num_hidden_layers": 2, "sliding_window": WINDOW}),
    "gemma2": (
        "gemma2",
        {
            **_GEMMA,
            "num_hidden_layers": 4,
            "layer_types": [_SLIDING, _FULL] * 2,
            "attn_logit_softcapping": 10.0,
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            **_GEMMA,
            "num_hidden_layers": 5,
            "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            "num_hidden_layers": 4,
            "layer_types": [_SLIDING, _FULL] * 2,
            "sliding_window": WINDOW,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 150000.0,
                "factor": 2.0,
                "original_max_position_embeddings": 1024,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "truncate": False,
            },
        },
    ),
}
KINDS = tuple(_KINDS)
"""Those that the CPU platform can run."""
_KINDS |= {
    "deepseek": (
        "deepseek_v3",
        {
            "num_hidden_layers": 2,
            "first_k_dense_replace": 2,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "q_lora_rank": 64,
        },
    ),
    "mamba2": (
        "mamba2",
        {"num_hidden_layers": 2, "num_heads": 4, "n_groups": 1, "intermediate_size": 256},
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            "hybrid_override_pattern": "M*-M*",
            "mamba_num_heads": 4,
            "mamba_head_dim": 64,
            "n_groups": 1,
        },
    ),
    "lfm2": (
        "lfm2",
        {
            "num_hidden_layers": 4,
            "layer_types": ["conv", _FULL] * 2,
            "head_dim": 32,
            "conv_dim": 128,
            "block_dim": 128,
        },
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention", _FULL] * 2,
            "head_dim": 256,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
}


def tiny_model(kind: str, folder: Path, **changes: object) -> Path:
    """Save a float32 model of one of the kinds above under `folder`, and return its folder.

    It has no tokenizer and no end token: pass `skip_tokenizer_init=True` and token ids.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, options = _KINDS[kind]
    config = AutoConfig.for_model(model_type, **COMMON | options | changes)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for name, weight in model.named_parameters():
            if "embed_tokens" in name:
                # Small, so that what attention gathers outweighs the current token.
                weight.normal_(std=0.01)
            elif name == "model.norm.weight" and config.tie_word_embeddings:
                weight.fill_(15.0)  # Makes up for the small embeddings in the logits.
            elif "q_norm" in name:
                weight.fill_(2.0)
            elif "sinks" in name:
                weight.normal_(mean=2.0)
            elif weight.ndim > 1:
                # Large, so that attention is sharp and one wrong key changes the output.
                weight.normal_(std=0.15)
    model.save_pretrained(folder / kind)
    return folder / kind
