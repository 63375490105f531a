"""Naming presets, and what is refused."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.keras_models import presets
from tests.keras_models.checks import start

pytestmark = pytest.mark.engine


def configure(model, env=(), **options):
    from vllm import EngineArgs

    with mock.patch.dict(os.environ, env):
        config = EngineArgs(model=model, **options).create_engine_config().model_config
    return {
        "folder": Path(config.model),
        "name": config.served_model_name,
        "dtype": str(config.dtype),
        "context": config.max_model_len,
    }


def configure_offline(model):
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        return configure(model, dtype="float32")


def default_dtype_on_gpu(capability):
    from kvcached.keras_models import arguments

    gpu = mock.Mock(is_cuda=lambda: True, has_device_capability=lambda least: capability >= least)
    with mock.patch.object(arguments, "current_platform", gpu):
        return arguments.resolve_dtype("auto"), arguments.resolve_dtype("float")


def test_a_preset_keeps_its_name_and_is_converted_once(in_vllm, tiny):
    name = f"keras_hub:{tiny('gpt2')}"
    first = in_vllm(configure, name, dtype="float32")
    assert (first["name"], first["dtype"], first["context"]) == (name, "torch.float32", 256)
    written = (first["folder"] / "graph.py").stat().st_mtime_ns
    assert in_vllm(configure_offline, name) == first
    assert (first["folder"] / "graph.py").stat().st_mtime_ns == written


def imported(*modules):
    return [module for module in modules if module in sys.modules]


def test_no_vllm_process_imports_keras_not_even_through_keras_hubs_plugin(in_vllm, tiny):
    start(in_vllm, tiny("gpt2"))
    assert in_vllm(imported, "vllm", "keras", "keras_hub", "tensorflow") == ["vllm"]


@pytest.mark.parametrize(("capability", "dtype"), [(75, "float16"), (80, "bfloat16")])
def test_the_default_dtype_follows_the_gpu_and_an_explicit_one_wins(in_vllm, capability, dtype):
    assert in_vllm(default_dtype_on_gpu, capability) == (dtype, "float32")


@pytest.mark.parametrize(
    ("name", "handle"),
    [
        ("gpt2_base_en", "keras/gpt2/keras/gpt2_base_en/"),
        ("kaggle://someone/gpt2/keras/tuned", "someone/gpt2/keras/tuned"),
    ],
)
def test_built_in_and_kaggle_names_are_fetched_from_kaggle(in_keras, tiny, name, handle):
    folder, [asked] = in_keras(presets.convert_from_kaggle, name, tiny("gpt2"))
    assert asked.startswith(handle)
    local = in_keras(presets.convert, tiny("gpt2"))
    weights = "model-00000.safetensors"
    assert (folder / weights).read_bytes() == (local / weights).read_bytes()


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("tensor_parallel_size", 2),
        ("pipeline_parallel_size", 2),
        ("enable_lora", True),
        ("quantization", "fp8"),
        ("runner", "pooling"),
        ("cpu_offload_gb", 1),
        ("hf_overrides", {"num_hidden_layers": 1}),
        ("dtype", "int8"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(in_vllm, option, value):
    with pytest.raises(ValueError, match=f"--{option.replace('_', '-')}"):
        in_vllm(configure, "keras_hub:./anything", **{option: value})


def test_a_wrong_keras_backend_is_refused(in_vllm):
    with pytest.raises(ValueError, match=r"KERAS_BACKEND='jax' .* set it to 'torch'"):
        in_vllm(configure, "keras_hub:./anything", env={"KERAS_BACKEND": "jax"})


def test_a_family_with_no_route_is_refused_by_name(in_vllm, in_keras, tmp_path):
    preset = in_keras(presets.save, "gpt_oss", tmp_path, num_layers=1)
    with pytest.raises(ValueError, match=r"attention of GptOss models .* families work: GPT2"):
        in_vllm(configure, f"keras_hub:{preset}")


def test_a_layer_that_misses_the_route_is_noticed(in_keras, tmp_path):
    preset = in_keras(presets.save, "llama", tmp_path, num_layers=1)
    with pytest.raises(ValueError, match="only 0 of the 1 layers of LlamaBackbone"):
        in_keras(presets.convert_without_route, preset)


def test_presets_that_would_answer_wrongly_are_refused(in_keras, tiny):
    with pytest.raises(ValueError, match="use_bidirectional_attention"):
        tiny("embedder")
    with pytest.raises(ValueError, match="overflow in float16"):
        tiny("llama3+int8", "float16")


def test_an_unknown_name_lists_the_forms_that_work(in_keras):
    with pytest.raises(ValueError, match="Unknown preset identifier"):
        in_keras(presets.convert, "./no_such_folder")
