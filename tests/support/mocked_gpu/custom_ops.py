"""CPU stand-ins for vLLM's compiled kernels. Attention computes nothing, but can be watched."""

from dataclasses import dataclass

import torch
import vllm.vllm_flash_attn  # noqa: F401  (registers its operators)

from ..fake_driver import FakeDriver
from .streams import launch

# An implementation lasts only as long as the library that registered it.
_libraries = []


@dataclass
class AttentionCall:
    """What one layer gave FlashAttention. The table's buffer is reused: clone it to keep it."""

    block_table: torch.Tensor
    seq_lens: torch.Tensor
    key_cache: torch.Tensor
    value_cache: torch.Tensor
    driver: FakeDriver

    def unbacked_blocks(self):
        """The ids in the table, stale row tails included, at which a kernel would fault."""
        caches = (self.key_cache, self.value_cache)
        blocks = self.block_table.unique().tolist()
        return [b for b in blocks if not all(self._is_backed(cache, b) for cache in caches)]

    def _is_backed(self, cache, block):
        # From the strides, as a graph's view may be longer or shorter than the cache is now.
        start = cache.data_ptr() + block * cache.stride(0) * cache.element_size()
        last = sum((cache.size(dim) - 1) * cache.stride(dim) for dim in range(1, cache.ndim))
        return self.driver.is_accessible(start, (last + 1) * cache.element_size())


def install(gpu):
    def flash_attention(q, k, v, k_new, v_new, q_v, out, *others):
        seq_lens, block_table = others[4], others[7]

        def observe():
            if gpu.on_attention and block_table is not None:
                gpu.on_attention(AttentionCall(block_table, seq_lens, k, v, gpu.driver))

        launch(observe)
        out = torch.zeros_like(q) if out is None else out.zero_()
        return out, torch.zeros(1), torch.zeros(1), torch.zeros(1)

    _implement("_vllm_fa3_C::fwd", flash_attention)
    _implement("_vllm_fa3_C::get_scheduler_metadata", lambda *_: torch.zeros(1, dtype=torch.int32))
    _implement("_C::weak_ref_tensor", torch.Tensor.detach)
    for name in filter(_only_writes_to_arguments, torch._C._dispatch_get_all_op_names()):
        _implement(name, lambda *args, **kwargs: None)


def _only_writes_to_arguments(name):
    namespace, _, operator = name.partition("::")
    return (
        namespace in ("_C", "_C_cache_ops", "_moe_C")
        and "." not in operator
        and not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
        and not getattr(getattr(torch.ops, namespace), operator).default._schema.returns
    )


def _implement(name, function):
    namespace, operator = name.split("::")
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    _libraries[-1].impl(operator, function, "CPU")
