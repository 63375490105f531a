"""The written graph: fit for compilation and capture, and never stale."""

import json

import pytest

from tests.keras_models import presets
from tests.keras_models.checks import PROMPTS, assert_equals_keras, cases, start
from tests.support import inline_engine, mocked_gpu
from tests.support.fake_driver import FakeDriver
from tests.support.remote import remote_process

pytestmark = pytest.mark.engine

GRAPHS = cases("gpt2", "gemma3", "llama3+int8", extended=["qwen3+int4"])


def operators_on_another_device(folder):
    """Run the graph on the meta device, which has no values to read. Return what it executed."""
    from types import SimpleNamespace

    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    from kvcached.keras_models.model import import_graph

    seen = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
            devices = {x.device.type for x in tensors}
            seen.add((function.overloadpacket.__name__, tensors[-1].is_floating_point(), *devices))
            return result

    graph = import_graph(folder)
    weights = {k: torch.empty(s, dtype=d, device="meta") for k, (s, d) in graph.WEIGHTS.items()}
    attention = {str(i): lambda query, key, value: query for i in range(len(graph.ATTENTION))}
    model = SimpleNamespace(
        weights=SimpleNamespace(**weights), attention=SimpleNamespace(**attention)
    )
    for count in (1, 5):
        positions = torch.arange(count, device="meta")
        with Recorder():
            hidden = graph.backbone(model, positions.int(), positions)
            assert graph.embed(model, positions.int()).shape == hidden.shape
            assert graph.logits(model, hidden).shape == (count, presets.VOCAB_SIZE)
    return seen


@pytest.mark.parametrize("name", GRAPHS)
def test_the_graph_stays_on_its_device_and_builds_no_tensor_from_python(
    in_vllm, in_keras, tiny, name
):
    seen = in_vllm(operators_on_another_device, in_keras(presets.convert, tiny(name)))
    assert {tuple(devices) for _, _, *devices in seen} == {("meta",)}
    assert not {"lift_fresh", "lift_fresh_copy"} & {operator for operator, *_ in seen}
    # A GPU multiplies no integer matrices.
    assert {is_float for operator, is_float, _ in seen if operator in ("mm", "bmm")} == {True}


def keras_bytes(preset):
    return sum(weight.value.nbytes for weight in presets.model(preset).weights)


@pytest.mark.parametrize("name", GRAPHS)
def test_each_weight_is_held_once_and_stays_quantized(in_keras, tiny, name):
    config = json.loads((in_keras(presets.convert, tiny(name)) / "config.json").read_text())
    assert config["checkpoint_bytes"] == pytest.approx(in_keras(keras_bytes, tiny(name)), rel=0.03)


def counter(name):
    from vllm.compilation.counter import compilation_counter

    return getattr(compilation_counter, name)


@pytest.mark.extended
def test_a_compiled_preset_follows_an_edit_in_place(in_vllm, in_keras, tmp_path):
    # Only a number in the graph differs, so every shape and the model's config stay the same.
    folders, pieces = [], "num_inductor_compiles"
    for factor in (1.0, 4.0):
        changes = {"num_layers": 1, "rope_position_scaling_factor": factor}
        preset = in_keras(presets.save, "llama3", tmp_path, **changes)
        folders.append(in_keras(presets.convert, preset))
        before = in_vllm(counter, pieces)
        start(in_vllm, preset, compilation_config={"mode": 3})
        assert in_vllm(counter, pieces) - before > 0
        assert_equals_keras(in_vllm, in_keras, preset)
    assert [folder.exists() for folder in folders] == [False, True]


def test_a_graph_from_outside_the_cache_is_not_run(in_vllm, tmp_path):
    (tmp_path / "graph.py").write_text("raise SystemExit")
    with pytest.raises(ValueError, match="holds code and is not under"):
        in_vllm(operators_on_another_device, tmp_path)


def serve_on_mocked_gpu(preset):
    gpu = mocked_gpu.install()
    inline_engine.start(f"keras_hub:{preset}", max_model_len=256, kv_cache_memory_bytes=None)
    inline_engine.generate(PROMPTS, max_tokens=3, ignore_eos=True)
    dtype = str(inline_engine.llm().model_config.dtype)
    inline_engine.stop()
    return dtype, gpu.graphs["replayed"]


@pytest.mark.extended
def test_the_gpu_worker_captures_and_replays_the_model_on_a_mocked_gpu(tiny, cache_env, tmp_path):
    driver = FakeDriver(tmp_path, capacity=1536 << 20)
    with remote_process(KVCACHED_CPU="0", **driver.env, **cache_env) as call:
        dtype, replays = call(serve_on_mocked_gpu, tiny("gemma2", "bfloat16"))
    assert dtype == "torch.bfloat16"
    assert replays > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "gemma3", "llama3+int8"])
def test_cuda_graphs_are_captured_and_agree_with_keras(in_keras, tiny, cache_env, name):
    preset = tiny(name, "bfloat16")
    env = {"KVCACHED_CPU": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", **cache_env}
    with remote_process(**env) as on_gpu:
        start(on_gpu, preset, dtype="auto")
        assert on_gpu(counter, "num_cudagraph_captured") > 0
        results = on_gpu(inline_engine.generate, PROMPTS, max_tokens=8, logprobs=5, ignore_eos=True)
    # Scored along the GPU's own tokens, as 16-bit rounding may break a near tie the other way.
    for result in results:
        prefixes = [result["prompt"] + result["tokens"][:count] for count in range(8)]
        expected = in_keras(presets.reference, preset, prefixes, 1)
        for step, (_, [row]) in zip(result["logprobs"], expected, strict=True):
            assert list(step.values()) == pytest.approx(row[list(step)], abs=0.15)
