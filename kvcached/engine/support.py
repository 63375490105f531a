"""What kvcached accepts of vLLM's options, and how it reads them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm.platforms import current_platform
from vllm.v1.core.sched.scheduler import Scheduler

from kvcached.engine import offload, seams
from kvcached.errors import Unsupported

_MANAGERS = {
    f"vllm.v1.core.single_type_kv_cache_manager.{kind}Manager"
    for kind in (
        "FullAttention",
        "SlidingWindow",
        "DFlashSlidingWindow",
        "RSWA",
        "ChunkedLocalAttention",
        "CrossAttention",
        "CircularBuffer",
        "Mamba",
    )
}
"""Those known to keep no block id from one step to the next, and to name no fixed block."""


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
    connector = transfer and (transfer.kv_connector_module_path or transfer.kv_connector)
    on_gpu = current_platform.is_cuda()
    refused = {
        f"the {current_platform.device_name} platform": not (on_gpu or current_platform.is_cpu()),
        f"the KV connector {connector}": connector not in (None, offload.CONNECTOR),
        "KV checksums": transfer is not None and transfer.enable_kv_checksum,
        "HiSparse": config.attention_config.hisparse_config is not None,
        "auxiliary outputs": config.aux_output_config.enabled,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "elastic expert parallelism": parallel.enable_elastic_ep,
        "fault tolerance": parallel.enable_fault_tolerance,
        f"the executor {executor}": executor not in ("uni", "mp", "ray"),
        "a GPU engine with vLLM's extensible KV cache turned off": on_gpu
        and not cache.enable_extensible_kv_cache
        and cache.kv_cache_memory_bytes is None
        and cache.num_gpu_blocks_override is None,
    }
    for what, is_asked_for in refused.items():
        if is_asked_for:
            raise refuse(what)
    if connector:
        seams.check(seams.OFFLOADING)


def check_scheduler(scheduler_class: type) -> None:
    if not issubclass(scheduler_class, Scheduler):
        raise refuse(f"{scheduler_class.__name__}, which is not derived from vLLM's Scheduler")


def check_layers(layers: Mapping[str, Any]) -> None:
    for name, layer in layers.items():
        manager = layer.manager_cls
        if f"{manager.__module__}.{manager.__name__}" not in _MANAGERS:
            raise refuse(f"the cache of layer {name}, which {manager.__name__} manages")


def take_over_sizing(cache_config: Any) -> ExplicitSize:
    """Clear vLLM's options for a fixed cache size, and return them: they become the limit."""
    size = ExplicitSize(cache_config.kv_cache_memory_bytes, cache_config.num_gpu_blocks_override)
    cache_config.kv_cache_memory_bytes = cache_config.num_gpu_blocks_override = None
    cache_config.enable_extensible_kv_cache = current_platform.is_cuda()
    return size
