"""vLLM's compiler passes, without the one that looks for CUDA kernels by name."""

from typing import Any

from vllm.compilation.passes.pass_manager import PostGradPassManager


class TorchCpuPassManager(PostGradPassManager):
    def configure(self, config: Any) -> None:
        super().configure(config)
        # That pass is always run, so a harmless one stands in. It only saves those kernels a copy.
        self.fix_functionalization = self.post_cleanup
