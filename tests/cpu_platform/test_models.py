import pytest

from tests.cpu_platform import reference
from tests.support import inline_engine
from tests.support.remote import remote_process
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


def test_async_scheduling_can_be_turned_off(call, tmp_path):
    model = call(reference.start_tiny, "llama", tmp_path, async_scheduling=False)
    assert call(scheduling) == ("uni", False)
    assert_equals_transformers(call, model)


def test_two_by_two_ranks_give_the_same_tokens(tmp_path):
    # A process of its own, because the ranks are forked and must not inherit an earlier engine.
    with remote_process(**inline_engine.INLINE_CPU) as call:
        ranks = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
        model = call(reference.start_tiny, "llama", tmp_path, **ranks)
        try:
            assert_equals_transformers(call, model)
        finally:
            call(inline_engine.stop)


def test_a_quantized_cache_is_refused_by_name(call, tmp_path):
    with pytest.raises(ValueError, match="does not support --kv-cache-dtype fp8"):
        call(reference.start_tiny, "llama", tmp_path, kv_cache_dtype="fp8")
