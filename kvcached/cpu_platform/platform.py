"""The platform class: vLLM's CPU support, configured as a GPU would be.

vLLM imports this module while it is still importing itself, hence the local imports.
"""

import os
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum, Platform

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def compute_threads() -> int:
    """One thread per rank unless the user asks for more, so that engines share cores well."""
    return int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0] or 1)


class TorchCpuPlatform(CpuPlatform):
    # vLLM compiles some helpers, such as the one that ranks logprobs, on their first request.
    simple_compile_backend = "eager"
    # Ray's executor places one worker for each unit of this resource. `ray start --num-gpus N`
    # declares them, on a machine with no GPU too.
    ray_device_key = "GPU"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # `--dtype auto` casts a float32 model to the first entry.
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        # Every named architecture selects kernels that only vLLM's CPU builds have.
        return CpuArchEnum.OTHER

    @classmethod
    def get_compile_backend(cls) -> str:
        return "inductor"

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        return "kvcached.cpu_platform.passes.TorchCpuPassManager"

    @classmethod
    def import_kernels(cls) -> None:
        """Load nothing: the worker installs plain-torch kernels instead."""

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        wanted = attn_selector_config
        unsupported = {
            "multi-head latent attention": wanted.use_mla,
            "sparse attention": wanted.use_sparse,
            "non-causal attention in a decoder": wanted.use_non_causal or wanted.use_mm_prefix,
            f"--kv-cache-dtype {wanted.kv_cache_dtype}": wanted.kv_cache_dtype
            not in (None, "auto", "bfloat16", "float16"),
        }
        if names := [name for name, is_wanted in unsupported.items() if is_wanted]:
            raise ValueError(
                f"KVCACHED_CPU does not support {' or '.join(names)}. "
                "Use a GPU, or vLLM's own CPU build."
            )
        return "kvcached.cpu_platform.attention.TorchAttentionBackend"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode
        from vllm.config.vllm import is_runtime_default

        compilation = vllm_config.compilation_config
        if is_runtime_default(compilation.mode):
            # Inductor takes minutes on a CPU.
            compilation.mode = CompilationMode.NONE
        compilation.custom_ops = ["none"]

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        # CpuPlatform's version is left out on purpose. It forces the multiprocess executor,
        # turns async scheduling off and preloads libraries, all in order to pin threads.
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "kvcached.cpu_platform.worker.TorchCpuWorker"
        parallel.enable_dbo = False
        if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
            vllm_config.cache_config.kv_cache_memory_bytes = int(gibibytes) << 30
        compilation = vllm_config.compilation_config
        compilation.cudagraph_capture_sizes = []
        # vLLM fills this in only where it captures graphs, but piecewise compilation needs it.
        compilation.compile_sizes = compilation.compile_sizes or []
        vllm_config.profiler_config.torch_profiler_dump_cuda_time_total = False

        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        # Unless this is set, to anything, vLLM wants a NUMA node for each worker.
        os.environ.setdefault("VLLM_CPU_SIM_MULTI_NUMA", "0")
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        # Workers are daemons, which may not start Inductor's pool of processes.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        if compute_threads() > 1:
            # OpenMP reads its policy when it loads, and its thread pool does not survive a fork.
            os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        # A GPU's default, where CpuPlatform would pick 128.
        Platform.update_block_size_for_backend.__func__(cls, vllm_config)

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        """Refuse here what the sampler would raise on, which would end the engine."""
        from vllm.exceptions import VLLMValidationError
        from vllm.sampling_params import SamplingParams
        from vllm.v1.worker.cpu import logits_processors as limits

        if not isinstance(params, SamplingParams):
            return
        stop_ids = params.all_stop_token_ids if params.min_tokens else ()
        for name, entries, limit in (
            ("allowed_token_ids", params.allowed_token_ids, limits.MAX_NUM_ALLOWED_TOKEN_IDS),
            ("logit_bias", params.logit_bias, limits.MAX_NUM_LOGIT_BIAS_TOKENS),
            # The model's own few end tokens join the list after this check.
            ("stop_token_ids", stop_ids, limits.MAX_NUM_STOP_TOKEN_IDS - 8),
        ):
            if len(entries or ()) > limit:
                raise VLLMValidationError(
                    f"{name} has {len(entries)} entries, but vLLM's sampler takes at most {limit}.",
                    parameter=name,
                )
