"""The inside of a real engine's process: its start, and the time that each phase of it takes."""

import time
from collections import Counter
from importlib import import_module

import vllm.v1.core.sched.async_scheduler  # noqa: F401  So that its import is not timed.
from vllm import EngineArgs, ModelRegistry
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.executor import UniProcExecutor

from tests.support.simulated.loop import Core

_seconds = Counter()


def _time(owner, name, phase, sign=1):
    original = getattr(owner, name)

    def timed(*args, **kwargs):
        began = time.perf_counter()
        result = original(*args, **kwargs)
        _seconds[phase] += sign * (time.perf_counter() - began)
        return result

    setattr(owner, name, timed)


class TimedCore(Core):
    """vLLM builds the scheduler, and with it the block pool, between these two methods."""

    def _initialize_kv_caches(self, config):
        plan = super()._initialize_kv_caches(config)
        _seconds["scheduler"] -= time.perf_counter()
        return plan

    def _initialize_effective_attention_block_size(self):
        _seconds["scheduler"] += time.perf_counter()
        super()._initialize_effective_attention_block_size()


def make_core(setup, outputs):
    for family in ("Llama", "Qwen3"):
        # Spares each engine the subprocess in which vLLM would inspect the class.
        module = import_module(f"vllm.model_executor.models.{family.lower()}")
        name = f"{family}ForCausalLM"
        ModelRegistry.register_model(name, getattr(module, name))
    if setup.prepare:
        setup.prepare()
    began = time.perf_counter()
    config = EngineArgs(**setup.options).create_engine_config(UsageContext.OPENAI_API_SERVER)
    _time(UniProcExecutor, "initialize_from_config", "allocate")
    _time(UniProcExecutor, "extend_kv_cache", "commit")
    if current_platform.is_cuda():
        from vllm.v1.worker.gpu_worker import Worker

        # What a plugin adds around the worker's own warm-up.
        _time(UniProcExecutor, "compile_or_warm_up_model", "around warm-up")
        _time(Worker, "compile_or_warm_up_model", "around warm-up", sign=-1)
    core = TimedCore(config, outputs)
    core.phases, core.start_seconds = dict(_seconds), time.perf_counter() - began
    return core
