"""One `vllm.LLM` at a time inside a `remote_process`. Nothing here runs in pytest's own process."""

import gc
from typing import Any

# Without a separate engine process, only the first engine pays for imports.
INLINE_CPU = {"KVCACHED_CPU": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

_running: list[Any] = []


def start(model: object, **options: Any) -> None:
    import vllm

    stop()
    defaults = {"kv_cache_memory_bytes": 128 << 20, "max_num_seqs": 8}
    _running.append(vllm.LLM(str(model), **{**defaults, **options}))


def stop() -> None:
    if _running:
        _running.pop().llm_engine.engine_core.shutdown()
        gc.collect()


def llm() -> Any:
    return _running[0]


def generate(prompts: list[Any], regex: str | None = None, **sampling: Any) -> list[dict[str, Any]]:
    """One plain dict per completion of text or token ids. Sampling is greedy unless set."""
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    if regex:
        sampling["structured_outputs"] = StructuredOutputsParams(regex=regex)

    def plain(steps: Any) -> list[dict[int, float]]:
        return [{token: x.logprob for token, x in step.items()} for step in steps or () if step]

    results = llm().generate(
        [prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(**{"temperature": 0, **sampling}),
        use_tqdm=False,
    )
    return [
        {
            "prompt": result.prompt_token_ids,
            "cached": result.num_cached_tokens,
            "prompt_logprobs": plain(result.prompt_logprobs),
            "tokens": list(output.token_ids),
            "text": output.text,
            "logprobs": plain(output.logprobs),
            "finish_reason": output.finish_reason,
        }
        for result in results
        for output in result.outputs
    ]
