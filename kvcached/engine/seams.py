"""Every part of vLLM that kvcached wraps, overrides or reaches into. All are checked at start."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from kvcached.errors import Unsupported

VLLM_SERIES = "0.36"


@dataclass(frozen=True)
class Seam:
    module: str
    path: str

    def __str__(self) -> str:
        return f"{self.module}.{self.path}"

    def wrap(self, wrapper: Callable[..., Any]) -> None:
        """From now on, call `wrapper(original, *args, **kwargs)` instead."""
        owner, name = self._place()
        setattr(owner, name, _wrapped(getattr(owner, name), wrapper))

    @contextmanager
    def wrapped(self, wrapper: Callable[..., Any]) -> Iterator[None]:
        """The same, within a `with` block."""
        owner, name = self._place()
        with replaced(owner, name, _wrapped(getattr(owner, name), wrapper)):
            yield

    def exists(self) -> bool:
        try:
            owner, name = self._place()
        except (ImportError, AttributeError):
            return False
        # What __init__ sets is not on the class, but its name is in the code.
        return hasattr(owner, name) or (
            inspect.isclass(owner)
            and (
                name in getattr(owner, "__dataclass_fields__", ())
                or name in inspect.unwrap(owner.__init__).__code__.co_names
            )
        )

    def _place(self) -> tuple[Any, str]:
        *parents, name = self.path.split(".")
        return functools.reduce(getattr, parents, import_module(self.module)), name


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _members(module: str, owner: str, names: str) -> list[Seam]:
    return [Seam(module, f"{owner}.{name}") for name in names.split()]


# Wrapped for the life of the process.
CREATE_CONFIG = Seam("vllm.engine.arg_utils", "EngineArgs.create_engine_config")
"""To refuse bad settings before any process starts."""
INIT_DEVICE = Seam("vllm.v1.worker.worker_base", "WorkerWrapperBase.init_device")
"""To mix into the worker class that vLLM or the user chose."""
INIT_KV_CACHES = Seam("vllm.v1.engine.core", "EngineCore._initialize_kv_caches")
"""To reach the engine core. Plugins load inside its __init__, too late to wrap that."""
SCHEDULER_CLASS = Seam("vllm.config.scheduler", "SchedulerConfig.get_scheduler_cls")
"""To mix into the scheduler class that vLLM or the user chose."""
PROMETHEUS_LOGGER = Seam("vllm.v1.metrics.loggers", "PrometheusStatLogger.__init__")
"""To learn that a front end has metrics."""
ENGINE_READY = Seam("vllm.v1.engine.core_client", "MPClient._apply_ready_response")
"""To learn which engines a front end serves."""
START_EXECUTOR = Seam("vllm.v1.executor.abstract", "Executor.__init__")
RAY_ENGINE_PLACES = Seam(
    "vllm.v1.engine.utils", "CoreEngineActorManager.create_dp_placement_groups"
)
RAY_ENGINE_VARIABLES = Seam("vllm.v1.engine.utils", "get_env_vars_to_copy")
"""To switch kvcached on in Ray's actors, and to check that their nodes have it."""
METRICS_REGISTRY = Seam("vllm.entrypoints.serve.instrumentator.metrics", "get_prometheus_registry")
ALL_METRICS = Seam("prometheus_client.multiprocess", "MultiProcessCollector.collect")
"""To add our metrics to /metrics, with one front end or several."""

# Wrapped for one step of start-up or sleep.
BLOCK_POOL = Seam("vllm.v1.core.kv_cache_coordinator", "BlockPool")
"""To give the scheduler a pool that changes size."""
GPU_BUFFER = Seam("vllm.v1.worker.extensible_kv_cache", "ExtensibleTensor")
CPU_BUFFER = Seam("vllm.v1.worker.utils", "_allocate_kv_cache_buffer")
"""To put the KV cache in our reservation."""
GPU_BIND = Seam("vllm.v1.worker.gpu.attn_utils", "bind_kv_cache_to_layers")
CPU_BIND = Seam("vllm.v1.worker.cpu.attn_utils", "bind_kv_cache_to_layers")
"""To check that what the layers are given lies in the reservation."""
MEMORY_INFO = Seam("torch.accelerator", "get_memory_info")
"""To hide the neighbours from profiling, sizing and sleep, which assume that there are none."""
WEIGHT_UPDATE = Seam("vllm.v1.worker.gpu_worker", "kv_cache_lent_for_weight_update")
"""To take the room for a weight update from the neighbours' caches."""
PROFILE_VERIFICATION = Seam(
    "vllm.v1.worker.gpu.model_runner", "GPUModelRunner.profile_adaptive_verification"
)
"""To keep its dummy requests, which are spread over the whole cache, within what is backed."""

FRONT_END = [
    CREATE_CONFIG,
    INIT_DEVICE,
    INIT_KV_CACHES,
    SCHEDULER_CLASS,
    PROMETHEUS_LOGGER,
    ENGINE_READY,
    START_EXECUTOR,
    RAY_ENGINE_PLACES,
    RAY_ENGINE_VARIABLES,
]
SCHEDULER = [
    BLOCK_POOL,
    *_members("vllm.v1.engine.core", "EngineCore", "deferred_step execute_dummy_batch"),
    *_members(
        "vllm.v1.engine.core",
        "EngineCoreProc",
        "input_queue is_running _make_ready_response _notify_idle_state_callbacks",
    ),
    *_members(
        "vllm.v1.core.sched.scheduler",
        "Scheduler",
        "schedule add_request reset_prefix_cache shutdown _get_local_prefix_cache_hit "
        "_preempt_request _free_request_blocks kv_holding_waiting async_kv_waiting "
        "_parked_reserved_blocks num_spec_tokens num_lookahead_tokens kv_event_publisher "
        "_handle_blocked_waiting_request _request_blocks_can_be_freed _inflight_prefills "
        "prefill_kv_stopped grammar_compile_error_reqs max_num_running_reqs pause_state "
        "deferred_frees max_num_scheduled_tokens current_step prefill_chunk_alignment block_size",
    ),
    *_members(
        "vllm.v1.core.block_pool",
        "BlockPool",
        "get_num_free_blocks get_usage touch deprioritize_blocks reset_prefix_cache "
        "move_block_hashes "
        "_maybe_evict_cached_block _weak_self free_block_queue metrics_collector",
    ),
    *_members(
        "vllm.v1.core.kv_cache_utils",
        "FreeKVCacheBlockQueue",
        "append_n popleft_n insert_before_cached _cached_head",
    ),
    *_members(
        "vllm.v1.core.kv_cache_manager",
        "KVCacheManager",
        "watermark_blocks take_events prefix_cache_lookup_enabled",
    ),
    Seam("vllm.v1.kv_cache_interface", "KVCacheGroup.max_allocated_blocks_per_request"),
]
_OFFLOADING = "vllm.distributed.kv_transfer.kv_connector.v1.offloading"
OFFLOADING = [
    *_members(
        f"{_OFFLOADING}.scheduler",
        "OffloadingConnectorScheduler",
        "_req_status _job_statuses _reset_fence",
    ),
    *_members(
        f"{_OFFLOADING}.state",
        "RequestOffloadState",
        "group_states finished_boundary_state_offloads",
    ),
    Seam(f"{_OFFLOADING}.common", "OffloadingConnectorMetadata.jobs_to_flush"),
    Seam(
        "vllm.v1.core.single_type_kv_cache_manager",
        "SingleTypeKVCacheManager._pending_boundary_state_offloads",
    ),
]
_TABLES = "block_tables input_block_tables redirect_writes_to_null_block"
_WORKER = [
    Seam("vllm.distributed", "get_world_group"),
    *_members(
        "vllm.config.parallel",
        "ParallelConfig",
        "_coord_store_port get_next_dp_init_port world_size_across_dp",
    ),
    Seam("vllm.v1.worker.utils", "copy_kv_cache_blocks_inplace"),
    Seam("vllm.v1.worker.extensible_kv_cache", "pad_kv_cache_segments"),
    *_members(
        "vllm.v1.worker.gpu_worker",
        "Worker",
        "init_device load_model get_kv_cache_layer_configs determine_available_memory "
        "initialize_from_config compile_or_warm_up_model extend_kv_cache "
        "disable_extensible_kv_cache sleep wake_up shutdown",
    ),
]
GPU_WORKER = [
    *_WORKER,
    GPU_BUFFER,
    GPU_BIND,
    MEMORY_INFO,
    PROFILE_VERIFICATION,
    WEIGHT_UPDATE,
    *_members("vllm.v1.worker.gpu_worker", "Worker", "reload_weights _start_weight_update"),
    Seam("vllm.v1.worker.extensible_kv_cache", "max_layer_reload_bytes"),
    Seam("vllm.v1.worker.gpu.model_states.interface", "ModelState.compute_sample_logits"),
    *_members("vllm.v1.worker.gpu.block_table", "BlockTables", _TABLES),
    *_members(
        "vllm.v1.worker.extensible_kv_cache",
        "ExtensibleKVCache",
        "reserved_headroom_bytes torch_reserve_growth_bytes set_torch_memory_limit",
    ),
]
SLEEP_BACKEND = [
    *_members("vllm.device_allocator.cumem", "CuMemAllocator", "_copy pointer_to_data"),
    *_members("vllm.device_allocator", "AllocationData", "handle tag cpu_backup_tensor is_asleep"),
    Seam("vllm.device_allocator.sleep_mode_backend", "CuMemBackend._get_allocator"),
]
CPU_WORKER = [
    *_WORKER,
    CPU_BUFFER,
    CPU_BIND,
    *_members("vllm.v1.worker.cpu.block_table", "CPUBlockTables", _TABLES),
]


def check(seams: list[Seam]) -> None:
    if missing := [str(seam) for seam in seams if not seam.exists()]:
        raise Unsupported(
            f"This vLLM lacks {', '.join(missing)}, which kvcached relies on. "
            f"Install vLLM {VLLM_SERIES}.x, or unset ENABLE_KVCACHED."
        )


def check_version(version: str) -> None:
    """A build with no release number, such as `dev` or `0.1.dev1+g1234`, stands on its seams."""
    release = re.match(r"v?(\d+\.\d+)(?!\d|\.dev)", version)
    if release and release[1] not in (VLLM_SERIES, "0.0"):
        raise Unsupported(
            f"kvcached works with vLLM {VLLM_SERIES}.x, but this is vLLM {version}. "
            f"Install vLLM {VLLM_SERIES}.x, or unset ENABLE_KVCACHED."
        )


def check_vllm() -> None:
    """What every process can check cheaply. Workers check their own seams before they load."""
    check_version(import_module("vllm").__version__)
    check(FRONT_END + SCHEDULER)
