import pytest

from kvcached import SettingError
from kvcached.serve import config
from kvcached.serve.kserve.model_config import DEFAULT, metadata
from tests.serve.conftest import TRITON_CONFIG

PROMPT = 'input { name: "text_input" data_type: TYPE_STRING dims: %s }'


@pytest.fixture
def load(tmp_path):
    def load(content, name="config.pbtxt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        (tmp_path / "models.yaml").write_text(
            f"models:\n  a:\n    model: m\n    triton_config: {name}"
        )
        return config.load(tmp_path / "models.yaml").models["a"].triton_config

    return load


def test_text_serialized_and_windows_files_give_the_same_config(load):
    parsed = load(TRITON_CONFIG)
    assert parsed.model_transaction_policy.decoupled
    assert load(parsed.SerializeToString(), "config.pb") == parsed
    assert load(TRITON_CONFIG.replace("\n", "\r\n").encode("utf-8-sig")) == parsed


def test_a_config_that_lists_no_tensors_leaves_them_to_the_backend(load):
    sample = load('backend: "vllm"\ninstance_group [{ count: 1 kind: KIND_MODEL }]')
    assert not sample.input
    assert metadata("a", sample) == metadata("a", DEFAULT)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('name: "a"\nbakend: "vllm"', '2:1 .* no field named "bakend"'),
        ("input [", "not a Triton ModelConfig"),
        (b"\n\x01a\xff", "a name ending in .pb"),
        ("", "sets no field"),
        (PROMPT % "-2", "negative dimension other than -1"),
        (PROMPT % "1 reshape { shape: -3 }", "negative dimension other than -1"),
        (PROMPT % "2", "must fit one element"),
        (PROMPT % "[]", "must fit one element"),
        (PROMPT % "1" * 2, "listed twice"),
        (PROMPT.replace("STRING", "FP32") % "1", "must be TYPE_STRING"),
        (PROMPT.replace("text_input", "input_ids") % "1", "'input_ids' cannot be served"),
        ('input { name: "stream" data_type: TYPE_BOOL dims: 1 }', "text_input is missing"),
        ('output { name: "logits" data_type: TYPE_FP32 dims: 1 }', "'logits' cannot be served"),
    ],
)
def test_a_bad_config_is_an_error_at_load_that_names_the_file_and_the_cause(load, content, cause):
    with pytest.raises(SettingError, match=rf":4: models.a.triton_config: .*config.pbtxt.*{cause}"):
        load(content)


def test_a_truncated_serialized_config_is_an_error(load):
    with pytest.raises(SettingError, match=r"config\.pb is not a Triton ModelConfig"):
        load(DEFAULT.SerializeToString()[:20], "config.pb")
