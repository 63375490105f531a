"""Puts the lasting wraps in place."""

import functools
import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from vllm.device_allocator.sleep_mode_backend import SleepModeBackendFactory
from vllm.logger import init_logger
from vllm.platforms import current_platform

from kvcached.engine import ray_nodes, seams, support
from kvcached.settings import Settings, unknown_variables

logger = init_logger(f"vllm.{__name__}")

_starting_core: ContextVar[Any] = ContextVar("starting_core", default=None)


@functools.cache
def install() -> None:
    # Our own records go where vLLM's go, in its format.
    logging.getLogger("kvcached").parent = logging.getLogger("vllm")
    seams.CREATE_CONFIG.wrap(_create_config)
    seams.INIT_DEVICE.wrap(_init_device)
    seams.INIT_KV_CACHES.wrap(_init_kv_caches)
    seams.SCHEDULER_CLASS.wrap(_scheduler_class)
    seams.PROMETHEUS_LOGGER.wrap(_prometheus_logger)
    seams.ENGINE_READY.wrap(_engine_ready)
    seams.START_EXECUTOR.wrap(ray_nodes.start_executor)
    seams.RAY_ENGINE_PLACES.wrap(ray_nodes.place_engines)
    seams.RAY_ENGINE_VARIABLES.wrap(ray_nodes.variables_to_copy)
    SleepModeBackendFactory.register_backend(
        "kvcached", "kvcached.engine.sleep_backend", "CopyOnceBackend"
    )


@functools.cache
def _mixed(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {"__module__": base.__module__})


def _create_config(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    Settings.from_environment()
    config = original(*args, **kwargs)
    for name in unknown_variables():
        logger.warning("kvcached does not know %s, and ignores it.", name)
    support.check_config(config)
    return config


def _init_device(original: Callable[..., Any], wrapper: Any) -> Any:
    support.check_config(wrapper.vllm_config)
    mixin: type
    if current_platform.is_cuda():
        seams.check(seams.GPU_WORKER)
        from kvcached.engine.gpu_worker import GpuWorker as mixin
    else:
        seams.check(seams.CPU_WORKER)
        from kvcached.engine.cpu_worker import CpuWorker as mixin
    wrapper.worker.__class__ = _mixed(mixin, wrapper.worker.__class__)
    return original(wrapper)


def _init_kv_caches(original: Callable[..., Any], core: Any, vllm_config: Any) -> Any:
    support.take_over_sizing(vllm_config.cache_config)
    kv_cache_config = original(core, vllm_config)
    if kv_cache_config.kv_cache_groups:
        _starting_core.set(core)
    else:
        logger.info("This model has no KV cache, so kvcached steps aside.")
    return kv_cache_config


def _scheduler_class(original: Callable[..., Any], scheduler_config: Any) -> Any:
    base, core = original(scheduler_config), _starting_core.get()
    if core is None:
        return base
    from kvcached.engine.scheduler import ElasticScheduler

    _starting_core.set(None)
    support.check_scheduler(base)
    return functools.partial(_mixed(ElasticScheduler, base), core=core)


def _prometheus_logger(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    from kvcached.engine import metrics

    original(*args, **kwargs)
    metrics.export()


def _engine_ready(original: Callable[..., Any], client: Any, response: bytes) -> None:
    from kvcached.engine import metrics

    original(client, response)
    metrics.follow(response)
