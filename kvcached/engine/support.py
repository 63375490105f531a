"""What kvcached accepts of vLLM's options, and how it reads them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm.platforms import current_platform
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    SlidingWindowManager,
    get_kv_cache_kind,
)

from kvcached.errors import Unsupported

_KINDS = {"full_attention": FullAttentionManager, "sliding_window": SlidingWindowManager}


class ExplicitSize(NamedTuple):
    bytes: int | None
    blocks: int | None


def refuse(what: str) -> Unsupported:
    return Unsupported(
        f"kvcached does not support {what}. Do without it, or unset ENABLE_KVCACHED."
    )


def check_config(config: Any) -> None:
    parallel, cache, transfer = (
        config.parallel_config,
        config.cache_config,
        config.kv_transfer_config,
    )
    executor = parallel.distributed_executor_backend
    on_gpu = current_platform.is_cuda()
    refused = {
        f"the {current_platform.device_name} platform": not (on_gpu or current_platform.is_cpu()),
        f"the KV connector {transfer and transfer.kv_connector}": transfer is not None,
        "HiSparse": config.attention_config.hisparse_config is not None,
        "auxiliary outputs": config.aux_output_config.enabled,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "elastic expert parallelism": parallel.enable_elastic_ep,
        f"the executor {executor}": executor not in ("uni", "mp", "ray"),
        "a GPU engine with vLLM's extensible KV cache turned off": on_gpu
        and not cache.enable_extensible_kv_cache
        and cache.kv_cache_memory_bytes is None
        and cache.num_gpu_blocks_override is None,
    }
    for what, is_asked_for in refused.items():
        if is_asked_for:
            raise refuse(what)


def check_scheduler(scheduler_class: type) -> None:
    if not issubclass(scheduler_class, Scheduler):
        raise refuse(f"{scheduler_class.__name__}, which is not derived from vLLM's Scheduler")


def check_layers(layers: Mapping[str, Any]) -> None:
    for name, layer in layers.items():
        kind = get_kv_cache_kind(layer.manager_config, [layer.spec]).value
        if _KINDS.get(kind) is not layer.manager_cls or not layer.spec.has_layer_views:
            raise refuse(f"the {kind} cache of layer {name} ({layer.manager_cls.__name__})")


def take_over_sizing(cache_config: Any) -> ExplicitSize:
    """Clear vLLM's options for a fixed cache size, and return them: they become the limit."""
    size = ExplicitSize(cache_config.kv_cache_memory_bytes, cache_config.num_gpu_blocks_override)
    cache_config.kv_cache_memory_bytes = cache_config.num_gpu_blocks_override = None
    cache_config.enable_extensible_kv_cache = current_platform.is_cuda()
    return size
