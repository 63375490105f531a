import pytest

from tests.cpu_platform import reference
from tests.support import feature_models, inline_engine
from tests.support.shared_process import shared_process
from tests.support.tiny_models import KINDS

pytestmark = pytest.mark.engine

PROMPTS = [reference.prompt(length) for length in (1, 40, 70, 300)]


def assert_equals_transformers(call, model):
    results = call(inline_engine.generate, PROMPTS, max_tokens=16, logprobs=0)
    tables = call(reference.logprobs, model, [r["prompt"] + r["tokens"] for r in results])
    for result, table in zip(results, tables, strict=True):
        expected = table[len(result["prompt"]) - 1 : -1]
        assert result["tokens"] == expected.argmax(-1).tolist()
        found = [max(step.values()) for step in result["logprobs"]]
        assert found == pytest.approx(expected.max(-1), abs=1e-3)
    assert len({token for result in results for token in result["tokens"]}) > 24


def scheduling():
    config = inline_engine.llm().llm_engine.vllm_config
    return (
        config.parallel_config.distributed_executor_backend,
        config.scheduler_config.async_scheduling,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_tokens_equal_transformers_with_chunked_prefill(call, tmp_path, kind):
    model = call(reference.start_tiny, kind, tmp_path, max_num_batched_tokens=200, block_size=16)
    assert_equals_transformers(call, model)
    assert call(scheduling) == ("uni", True)


def test_chunked_local_attention_equals_transformers(call, tmp_path):
    model = call(feature_models.llama4, tmp_path)
    call(inline_engine.start, model, skip_tokenizer_init=True, max_num_batched_tokens=200)
    assert_equals_transformers(call, model)


def embeddings(model):
    """vLLM's, and those of transformers."""
    import torch
    from transformers import BertModel

    inline_engine.start(model, dtype="float32")
    prompts = [[token % 256 for token in prompt] for prompt in PROMPTS]
    results = inline_engine.llm().embed([{"prompt_token_ids": prompt} for prompt in prompts])
    bert = BertModel.from_pretrained(model).requires_grad_(False)
    firsts = [bert(torch.tensor([prompt])).last_hidden_state[0, 0] for prompt in prompts]
    return [r.outputs.embedding for r in results], [(x / x.norm()).tolist() for x in firsts]


def test_an_encoder_equals_transformers(call, tmp_path):
    for found, expected in zip(*call(embeddings, call(feature_models.bert, tmp_path)), strict=True):
        assert found == pytest.approx(expected, abs=1e-4)


def transcripts(model):
    """vLLM's tokens, and those that transformers would choose after each of them."""
    import torch
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration
    from vllm import SamplingParams

    inline_engine.start(model, dtype="float32")
    whisper = WhisperForConditionalGeneration.from_pretrained(model)
    start, seeds = whisper.config.decoder_start_token_id, range(3)
    results = inline_engine.llm().generate(
        [feature_models.whisper_prompt(start, seed) for seed in seeds],
        SamplingParams(temperature=0, ignore_eos=True, detokenize=False),
    )
    found = [list(result.outputs[0].token_ids) for result in results]
    extract = WhisperFeatureExtractor.from_pretrained(model)
    heard = extract([feature_models.sound(seed) for seed in seeds], return_tensors="pt")
    before = torch.tensor([[start, *tokens[:-1]] for tokens in found])
    return found, whisper(**heard, decoder_input_ids=before).logits.argmax(-1).tolist()


def test_cross_attention_equals_transformers(call, tmp_path):
    found, expected = call(transcripts, call(feature_models.whisper, tmp_path))
    assert found == expected
    assert len(set(map(tuple, found))) == 3


def test_async_scheduling_can_be_turned_off(call, tmp_path):
    model = call(reference.start_tiny, "llama", tmp_path, async_scheduling=False)
    assert call(scheduling) == ("uni", False)
    assert_equals_transformers(call, model)


def test_two_by_two_ranks_give_the_same_tokens(pytestconfig, tmp_path):
    # Another process, because the ranks are forked and must not inherit an earlier engine.
    call = shared_process(pytestconfig, KVCACHED_CPU="1")
    ranks = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    model = call(reference.start_tiny, "llama", tmp_path, **ranks)
    try:
        assert_equals_transformers(call, model)
    finally:
        call(inline_engine.stop)


def test_a_quantized_cache_is_refused_by_name(call, tmp_path):
    with pytest.raises(ValueError, match="does not support --kv-cache-dtype fp8"):
        call(reference.start_tiny, "llama", tmp_path, kv_cache_dtype="fp8")
