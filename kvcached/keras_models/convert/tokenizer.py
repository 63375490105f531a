"""Saves a preset's tokenizer in the fast format of transformers, which all of vLLM understands."""

import json
from pathlib import Path
from typing import Any

from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Tokenizer, processors
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import SpmConverter

from kvcached.keras_models.convert.preset import Preset

# A chat format is recognised by its markers in the vocabulary. The first one ends a turn.
_CHAT_MARKERS = {
    "llama3": ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"),
    "gemma": ("<end_of_turn>", "<start_of_turn>"),
    "chatml": ("<|im_end|>", "<|im_start|>"),
    "mistral_v3": ("</s>", "[INST]", "[/INST]"),
}
# These formats are written in plain text, so only the family tells.
_FAMILY_FORMATS = {"Llama": "llama2", "Mistral": "mistral"}
_PROBE = "The quick brown fox, it's 12345!\n\n  Twice  spaced\tnaïve 日本語 🙂"


def save_tokenizer(preset: Preset, folder: Path) -> dict[str, Any]:
    """Write the tokenizer's files, and return the special token ids for the model's config."""
    original = preset.tokenizer()
    fast = (
        _from_sentencepiece(original.proto) if hasattr(original, "proto") else _from_bpe(original)
    )
    original.sequence_length = None
    if fast.encode(_PROBE).ids != [int(token) for token in original.tokenize(_PROBE)]:
        raise ValueError(f"its {type(original).__name__} has options that vLLM cannot reproduce.")

    chat_format = _chat_format(preset, fast)
    markers = _CHAT_MARKERS.get(chat_format or "", ())
    start, end = original.start_token, original.end_token
    fast.add_special_tokens(_whole([token for token in (start, end, *markers) if token]))
    if start and preset.adds_start_token():
        # The token's text may hold characters that mean something in a template.
        fast.post_processor = processors.TemplateProcessing(
            single="start $A",
            pair="start $A $B",
            special_tokens=[{"id": "start", "ids": [original.start_token_id], "tokens": [start]}],
        )
    PreTrainedTokenizerFast(
        tokenizer_object=fast,
        bos_token=start,
        eos_token=end,
        chat_template=_chat_template(preset, chat_format),
        clean_up_tokenization_spaces=False,
    ).save_pretrained(folder)

    stated = preset.transformers_json("generation_config.json").get("eos_token_id")
    ends = [
        original.end_token_id,
        getattr(original, "end_token2_id", None),
        *map(fast.token_to_id, markers[:1]),
        *(stated if isinstance(stated, list) else [stated]),
    ]
    return {
        "bos_token_id": original.start_token_id,
        "eos_token_id": [token for token in dict.fromkeys(ends) if token is not None],
    }


def _whole(tokens: list[str]) -> list[AddedToken]:
    return [AddedToken(token, normalized=False, special=True) for token in tokens]


def _from_bpe(original: Any) -> Tokenizer:
    original._maybe_initialized_tokenizers()
    state = json.loads(original._tokenizer.to_str())
    # vLLM drops special tokens from its output, but `<think>` is merely one that is never split.
    for token in state["added_tokens"]:
        token["special"] = token["content"] in original.special_tokens
    return Tokenizer.from_str(json.dumps(state))


def _from_sentencepiece(serialized: bytes) -> Tokenizer:
    proto = sentencepiece_model_pb2.ModelProto.FromString(serialized)
    vocabulary: Any
    if proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        vocabulary = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    elif proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        vocabulary = [(piece.piece, piece.score) for piece in proto.pieces]
    else:
        raise ValueError("its SentencePiece model is neither of type BPE nor of type unigram.")
    fast = SpmConverter.build_tokenizer_from_spm_proto(proto, vocabulary)
    fast.add_special_tokens(_whole([x.piece for x in proto.pieces if x.type == x.CONTROL]))
    return fast


def _chat_format(preset: Preset, fast: Tokenizer) -> str | None:
    for name, markers in _CHAT_MARKERS.items():
        if all(fast.token_to_id(marker) is not None for marker in markers):
            return name
    # Vicuna is a Llama 2 that was tuned on another format.
    return "vicuna" if "vicuna" in preset.name.lower() else _FAMILY_FORMATS.get(preset.family)


def _chat_template(preset: Preset, chat_format: str | None) -> Any:
    own = preset.text("chat_template.jinja")
    own = own or preset.transformers_json("tokenizer_config.json").get("chat_template")
    if isinstance(own, list):
        return {entry["name"]: entry["template"] for entry in own}
    if own or chat_format is None:
        return own
    return (Path(__file__).parent / "chat_templates" / f"{chat_format}.jinja").read_text()
