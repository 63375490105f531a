"""Fast 16-bit linear layers on processors with no 16-bit arithmetic.

There torch multiplies element by element, nine times slower than in float32 for a long prompt.
"""

from functools import cache

import torch
from torch import Tensor

# With fewer tokens the product is bound by memory, and widening the weights only adds to that.
MIN_TOKENS = 4
# Weights are widened a slice at a time, which stays in the processor's cache.
SLICE_ELEMENTS = 1 << 18


def speed_up_linear(dtype: torch.dtype) -> None:
    """Replace torch's CPU kernel for `linear` in this process, if it is slow for `dtype`."""
    if (dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()) or (
        dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported()
    ):
        _override()


@cache  # The override lasts as long as the library object does.
def _override() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    library.impl("linear", widened_linear, "CPU")
    return library


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim != 2 or weight.element_size() != 2 or x.numel() < MIN_TOKENS * x.shape[-1]:
        result = x @ weight.t()
    else:
        wide = x.float()
        slices = weight.split(max(1, SLICE_ELEMENTS // weight.shape[1]))
        result = torch.cat([wide @ part.float().T for part in slices], -1)
    return (result if bias is None else result + bias).to(x.dtype)
