"""The worker: vLLM's CPU worker with plain-torch kernels and a modest default KV cache."""

from typing import Any

import torch
from vllm.config import CompilationMode
from vllm.logger import init_logger
from vllm.utils.cpu_resource_utils import get_memory_node_info
from vllm.v1.worker.cpu_worker import CPUWorker

from kvcached.cpu_platform.kernels import install_kernels
from kvcached.cpu_platform.linear import speed_up_linear
from kvcached.cpu_platform.platform import compute_threads

logger = init_logger(f"vllm.{__name__}")

DEFAULT_KV_BYTES = 1 << 30


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        install_kernels()
        torch.set_num_threads(compute_threads())
        super().__init__(*args, **kwargs)
        speed_up_linear(self.model_config.dtype)

    def determine_available_memory(self) -> int:
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is not None or cache.gpu_memory_utilization is not None:
            return super().determine_available_memory()
        # Left to itself, vLLM asks for nine tenths of the machine's memory.
        if self.compilation_config.mode != CompilationMode.NONE:
            self.model_runner.warming_up_model()
        wanted = max(DEFAULT_KV_BYTES, self._longest_request_bytes())
        size: int = min(wanted, get_memory_node_info().available_memory // 2)
        logger.info("The KV cache may take %d MiB; --kv-cache-memory-bytes sets it.", size >> 20)
        return size

    def _longest_request_bytes(self) -> int:
        model, parallel = self.model_config, self.parallel_config
        width = 2 * model.get_num_kv_heads(parallel) * model.get_head_size()
        token_bytes = model.get_num_layers(parallel) * width * model.dtype.itemsize
        # The extra quarter covers the null block and the padding of uneven groups.
        return token_bytes * model.max_model_len * 5 // 4
