import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvcached import SettingError, extras
from kvcached.cli.kvctl import app
from kvcached.serve import config

MODEL = "models:\n  a:\n    model: m\n"


@pytest.fixture
def load(tmp_path):
    def load(text, gpus=0, encoding="utf-8"):
        (tmp_path / "models.yaml").write_bytes(text.encode(encoding))
        return config.load(tmp_path / "models.yaml", gpus)

    return load


def test_the_default_address_is_loopback(load):
    assert str(load(MODEL).listen) == "127.0.0.1:8000"
    assert load(MODEL).grpc is None


@pytest.mark.parametrize("typed", ["9000", ":9000", "localhost:9000", "http://127.0.0.1:9000/"])
def test_an_address_with_no_other_host_is_loopback(load, typed):
    assert load(f"listen: {typed}\n{MODEL}").listen == ("127.0.0.1", 9000)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(MODEL.replace("\n", "\r\n"), encoding=encoding) == load(MODEL)


def test_values_stay_as_typed(load):
    text = "models:\n  no:\n    model: 007\n    args: [--x, 1.10, off]\n    env: {A: yes}\n"
    spec = load(text).models["no"]
    assert (spec.model, spec.args, spec.env) == ("007", ("--x", "1.10", "off"), {"A": "yes"})


@pytest.mark.parametrize(
    "typed",
    [
        """[--len, 8, --json, '{"a": 1}']""",
        """>\n      --len 8\n      --json '{"a": 1}'""",
        """\n      - --len 8\n      - '--json {"a": 1}'""",
    ],
)
def test_arguments_may_be_words_a_line_or_a_flag_to_an_item(load, typed):
    args = load(f"{MODEL}    args: {typed}\n").models["a"].args
    assert args == ("--len", "8", "--json", '{"a": 1}')


def test_anchors_share_settings_that_a_model_may_override(load):
    text = "models:\n  a: &base {model: m, sleep_after: 5m}\n  b: {<<: *base, model: n}\n"
    spec = load(text).models["b"]
    assert (spec.model, spec.sleep_after) == ("n", 300)


def test_paths_are_relative_to_the_file(load, tmp_path):
    (tmp_path / "preset").mkdir()
    loaded = load("logs: out\nmodels:\n  a: {model: 'keras_hub:./preset'}\n")
    assert loaded.logs == tmp_path / "out"
    assert loaded.models["a"].model == f"keras_hub:{tmp_path}/preset"
    assert loaded.models["a"].folder == tmp_path


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{MODEL}    flor: 1G\n", r":4: models.a.flor: unknown key. Did you mean `floor`"),
        (f"{MODEL}    flor:\n", r":4: models.a.flor: unknown key"),
        (f"{MODEL}port: 1\n", r":4: port: unknown key. The keys are listen"),
        (f"{MODEL}  a:\n    model: n\n", r":4: models.a: this key is on line 2 already"),
        (f"{MODEL}    floor: lots\n", r":4: models.a.floor: .*such as 512M"),
        (f"{MODEL}    floor: 2G\n    limit: 1G\n", r":2: models.a: the floor .* above the limit"),
        (f"{MODEL}    replicas: 0\n", r":4: models.a.replicas: .* 1, not '0'"),
        (f"{MODEL}    sleep_after: soon\n", r":4: models.a.sleep_after: 'soon' is not a time"),
        (f"{MODEL}    args: [--config, a.yaml]\n", r":4: models.a.args: --config cannot"),
        (f'{MODEL}    args: --hf-overrides {{"a":1}}\n', r":4: models.a.args: .* single quotes"),
        (f"{MODEL}    args: [--port=1]\n", r":4: models.a.args: --port cannot .* `listen`"),
        (f"{MODEL}    args: [--x, {{a: 1}}]\n", r":4: models.a.args.1: .* in quotes"),
        (f"{MODEL}    args: [-tp, 2]\n    devices: 0\n", r":2: models.a: `args` ask for 2 GPUs"),
        (f"{MODEL}    devices: [0, 2]\n", r":4: models.a.devices: the GPUs here are 0 to 1"),
        (f"{MODEL}    env: {{KVCACHED_LIMIT: x}}\n", r":4: models.a.env: KVCACHED_LIMIT='x'"),
        (f"{MODEL}    env: {{ENABLE_KVCACHED: 0}}\n", r":4: models.a.env.ENABLE_KVCACHED: this"),
        (f"{MODEL}\tfloor: 1G\n", r":4: not YAML: .* a tab"),
        (f"{MODEL}listen: example\n", r":4: listen: 'example' is not an address"),
        (f"{MODEL}grpc: 8000\n", r":4: grpc: this is the address of `listen`"),
        (f"{MODEL}api_keys: ['${{KEY}}']\n", r":4: api_keys.0: .* VLLM_API_KEY"),
        (f"{MODEL}api_keys:\n", r":4: api_keys: this is empty"),
        (f"{MODEL}api_keys: ' '\n", r":4: api_keys: this is empty"),
        (f"{MODEL}    env: {{A: }}\n", r":4: models.a.env.A: this has no value"),
        ("models:\n  a: {model: ./gone}\n", r":2: models.a.model: .* does not exist"),
        ("models:\n  a: {model: --help}\n", r":2: models.a.model: give a Hugging Face name"),
        ("models:\n  a: {floor: 1G}\n", r":2: models.a.model: this key is required"),
        ("models:\n  ../a: {model: m}\n", r":2: models.../a: a model's name is"),
        ("models: &m {a: *m}\n", r":1: models.a: .* an alias contains itself"),
        ("", r": models: this key is required"),
    ],
)
def test_a_mistake_is_reported_with_its_key_and_line(load, text, message):
    with pytest.raises(SettingError, match=rf"models\.yaml{message}"):
        load(text, gpus=2)


def test_check_accepts_the_example_without_importing_torch_or_vllm():
    example = Path(__file__).parents[2] / "examples/models.yaml"
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("kvctl")]
    result = subprocess.run([*command, "serve", "--check", example], capture_output=True, text=True)
    assert result.returncode == 0
    assert "valid" in result.stdout and "story" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "aiohttp" in imported and not imported & {"torch", "vllm"}


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    result = CliRunner().invoke(app, ["serve", "models.yaml"])
    assert result.exit_code == 2
    assert extras.install_command("serve") in result.stderr
