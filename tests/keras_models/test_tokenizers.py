import json
import random
import re
from pathlib import Path

import pytest

from tests.keras_models import presets
from tests.keras_models.checks import start
from tests.support import inline_engine

pytestmark = pytest.mark.engine

_PARTS = [*"aeiouthrs \n\t.,'1é日🙂", " the", " quick", "  ", "\n\n", " is", "brown", "fox", "ﬁ"]
_RANDOM = random.Random(0)
TEXTS = ["".join(_RANDOM.choices(_PARTS, k=_RANDOM.randrange(1, 25))) for _ in range(300)]
DIALOGUE = [
    {"role": role, "content": content}
    for role, content in [("system", "S"), ("user", "A"), ("assistant", "B"), ("user", "C")]
]


@pytest.fixture(scope="module")
def saved(in_keras, tmp_path_factory):
    """Gives a preset by name, and the folder of its converted tokenizer."""
    folder = tmp_path_factory.mktemp("tokenizers")
    return lambda name: in_keras(presets.convert_tokenizer, name, folder)


def tokenizer(folder):
    from vllm.tokenizers import get_tokenizer

    from kvcached.keras_models.config import register_architecture

    register_architecture()
    return get_tokenizer(folder)


def encode(folder, texts):
    return tokenizer(folder)(texts).input_ids


def stream(folder, ids):
    """The pieces of text that vLLM would send for `ids`, after a prompt of one word."""
    from types import SimpleNamespace

    from vllm import SamplingParams
    from vllm.v1.engine.detokenizer import FastIncrementalDetokenizer

    fast = tokenizer(folder)
    request = SimpleNamespace(
        request_id="0", sampling_params=SamplingParams(), prompt_token_ids=fast.encode("the")
    )
    detokenizer = FastIncrementalDetokenizer(fast, request)
    return [detokenizer.decode_next(token) for token in ids]


def render(folder):
    """The dialogue as the model sees it: token by token, with markers in one piece."""
    fast = tokenizer(folder)
    ids = fast.apply_chat_template(DIALOGUE, add_generation_prompt=True, return_dict=False)
    whole = fast.added_tokens_decoder
    pieces = fast.convert_ids_to_tokens(ids)
    text = fast.decode(ids)
    return text, [piece for token, piece in zip(ids, pieces, strict=True) if token in whole]


@pytest.mark.parametrize(
    "name", ["gpt2", "opt", "llama3", "qwen2", "llama", "gemma3", "mistral_v3", "unigram"]
)
def test_ids_equal_keras_hubs(in_vllm, in_keras, saved, name):
    preset, folder = saved(name)
    assert in_vllm(encode, folder, TEXTS) == in_keras(presets.tokenize, preset, TEXTS)


@pytest.mark.parametrize("name", ["qwen3", "llama", "gemma3"])
def test_streamed_text_keeps_spaces_and_whole_characters(in_vllm, in_keras, saved, name):
    preset, folder = saved(name)
    text = " quick  fox é日本🙂\n\nis red<think>"
    prompt, whole = in_keras(presets.tokenize, preset, ["the", "the" + text])
    pieces = in_vllm(stream, folder, whole[len(prompt) :])
    assert "".join(pieces) == text


@pytest.mark.parametrize(
    ("name", "text", "first_markers"),
    [
        (
            "gemma3",
            "<bos><start_of_turn>user\nS\n\nA<end_of_turn>\n<start_of_turn>model\nB<end_of_turn>\n"
            "<start_of_turn>user\nC<end_of_turn>\n<start_of_turn>model\n",
            ["<bos>", "<start_of_turn>", "<end_of_turn>"],
        ),
        (
            "qwen2",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nA<|im_end|>\n"
            "<|im_start|>assistant\nB<|im_end|>\n<|im_start|>user\nC<|im_end|>\n"
            "<|im_start|>assistant\n",
            ["<|im_start|>", "<|im_end|>", "<|im_start|>"],
        ),
        (
            "llama3",
            "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\nA<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\nB<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\nC<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
            ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"],
        ),
        (
            "llama",
            "<s> [INST] <<SYS>>\nS\n<</SYS>>\n\nA [/INST] B </s><s> [INST] C [/INST]",
            ["<s>", "</s>", "<s>"],
        ),
        ("mistral", "<s> [INST] S\n\nA [/INST] B</s> [INST] C [/INST]", ["<s>", "</s>"]),
        (
            "mistral_v3",
            "<s>[INST] S\n\nA[/INST] B</s>[INST] C[/INST]",
            ["<s>", "[INST]", "[/INST]"],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_each_family_has_its_chat_format(in_vllm, saved, name, text, first_markers):
    rendered, markers = in_vllm(render, saved(name)[1])
    assert (rendered, markers[:3]) == (text, first_markers)


def test_a_presets_own_template_and_start_token_setting_win(in_vllm, in_keras, tmp_path):
    preset = Path(in_keras(presets.save, "llama", tmp_path, num_layers=1))
    vicuna = preset.rename(tmp_path / "my_vicuna")
    text, _ = in_vllm(render, in_keras(presets.convert, str(vicuna)))
    assert text == "<s> S USER: A ASSISTANT: B</s> USER: C ASSISTANT:"

    (vicuna / "chat_template.jinja").write_text("{{ messages[-1].content }}!")
    (vicuna / "preprocessor.json").write_text(json.dumps({"config": {"add_start_token": False}}))
    folder = in_keras(presets.convert, str(vicuna))
    assert in_vllm(render, folder) == ("C!", [])
    [with_start] = in_keras(presets.tokenize, str(vicuna), ["the fox"])
    assert in_vllm(encode, folder, ["the fox"]) == [with_start[1:]]


def end_token_ids():
    return inline_engine.llm().model_config.try_get_generation_config()["eos_token_id"]


def token_id(token):
    return inline_engine.llm().get_tokenizer().convert_tokens_to_ids(token)


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("llama3", ["<|end_of_text|>", "<|eot_id|>"]),
        pytest.param("gemma", ["<eos>", "<end_of_turn>"], marks=pytest.mark.extended),
    ],
)
def test_generation_stops_on_end_tokens_and_follows_a_grammar(in_vllm, tiny, name, ends):
    start(in_vllm, tiny(name))
    ids = [in_vllm(token_id, end) for end in ends]
    # An engine in its client's process acts on the first alone, so the server test has the rest.
    assert in_vllm(end_token_ids) == ids
    [result] = in_vllm(inline_engine.generate, ["the fox"], logit_bias={ids[0]: 100})
    assert (result["text"], result["finish_reason"], result["tokens"]) == ("", "stop", ids[:1])
    pattern = "the (red|blue) fox, [0-9]{2} é"
    [result] = in_vllm(inline_engine.generate, ["the fox"], regex=pattern, max_tokens=40)
    assert re.fullmatch(pattern, result["text"])
    assert result["finish_reason"] == "stop"
