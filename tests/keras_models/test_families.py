import pytest

from tests.keras_models import presets
from tests.keras_models.checks import PROMPTS, assert_equals_keras, cases, start
from tests.keras_models.presets import WINDOW
from tests.support import inline_engine

pytestmark = pytest.mark.engine

FULL, CAPPED = (None, None), 5.0
# Each layer's window and soft cap.
LAYERS = {
    "gpt2": [FULL] * 2,
    "opt": [FULL] * 2,
    "llama": [FULL] * 2,
    "llama3": [FULL] * 2,
    "gemma": [FULL] * 2,
    "gemma2": [(WINDOW, CAPPED), (None, CAPPED)],
    "gemma3": [(WINDOW, None)] * 5 + [FULL],
    "gemma3_vision": [(WINDOW, None)] * 2,
    "qwen2": [(WINDOW, None)] * 2,
    "qwen3": [FULL] * 2,
    "mistral": [(WINDOW, None)] * 2,
}
# These are built of the same layers as gemma2, llama3 and gemma3.
ALIKE = ["gemma", "llama", "gemma3_vision"]


def attention_layers():
    """The window and soft cap of each layer that has a cache bound, and the number of groups."""
    engine = inline_engine.llm().llm_engine
    layers = engine.vllm_config.compilation_config.static_forward_context.values()
    groups = engine.engine_core.engine_core.scheduler.kv_cache_config.kv_cache_groups
    bound = [layer.impl for layer in layers if layer.kv_cache.numel()]
    return [(impl.sliding_window, impl.logits_soft_cap) for impl in bound], len(groups)


def model_dtype():
    return str(inline_engine.llm().model_config.dtype)


def reset_prefix_cache():
    assert inline_engine.llm().reset_prefix_cache()


def chat(question):
    from vllm import SamplingParams

    messages = [{"role": "user", "content": question}]
    [result] = inline_engine.llm().chat(messages, SamplingParams(temperature=0), use_tqdm=False)
    return result.outputs[0].text, result.outputs[0].finish_reason


@pytest.mark.parametrize("name", cases(*(n for n in LAYERS if n not in ALIKE), extended=ALIKE))
def test_every_family_equals_keras(in_vllm, in_keras, tiny, name):
    start(in_vllm, tiny(name))
    assert_equals_keras(in_vllm, in_keras, tiny(name))
    layers, groups = in_vllm(attention_layers)
    assert layers == LAYERS[name]
    assert (groups > 1) == (len(set(layers)) > 1)


@pytest.mark.parametrize("name", cases("llama3+int8", extended=["gemma+lora", "qwen3+int4"]))
def test_tuned_and_quantized_presets_equal_keras(in_vllm, in_keras, tiny, name):
    start(in_vllm, tiny(name))
    # Keras rounds activations to int8, where a difference in the last bit can move one by a step.
    assert_equals_keras(in_vllm, in_keras, tiny(name), tolerance=0.02 if "int" in name else 1e-4)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("gemma2", "auto"), pytest.param("gpt2", "float16", marks=pytest.mark.extended)],
)
def test_16_bit_models_stay_close_to_float32(in_vllm, in_keras, tiny, name, dtype):
    resolved = dtype.replace("auto", "bfloat16")
    preset = tiny(name, resolved)
    start(in_vllm, preset, dtype=dtype)
    assert in_vllm(model_dtype) == f"torch.{resolved}"
    results = in_vllm(inline_engine.generate, PROMPTS, max_tokens=1, logprobs=20)
    expected = in_keras(presets.reference, preset, PROMPTS, 1)
    for result, (_, [row]) in zip(results, expected, strict=True):
        [step] = result["logprobs"]
        assert list(step.values()) == pytest.approx(row[list(step)], abs=0.08)


@pytest.mark.extended
@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_equal_keras(in_vllm, in_keras, model):
    preset = f"hf://{model}"
    in_keras(presets.convert, preset)
    start(in_vllm, preset)
    texts = ["The capital of France is", "It was the best of times,  it was the worst. " * 3]
    prompts = in_keras(presets.tokenize, preset, texts)
    assert [r["prompt"] for r in in_vllm(inline_engine.generate, texts, max_tokens=1)] == prompts
    in_vllm(reset_prefix_cache)
    # GPT-2's logits lie near -100, where Keras's own float32 result is 1e-4 from the exact one.
    assert_equals_keras(in_vllm, in_keras, preset, prompts, slack=3 if "gpt2" in model else 1)
    if "Instruct" in model:
        answer = in_vllm(chat, "What is the capital of France?")
        assert answer == ("The capital of France is Paris.", "stop")
