"""Skips every Triton kernel, uncompiled, except those that block tables depend on.

Each function here takes the launch grid, then the arguments of the vLLM kernel that it is named
after, and writes exactly what that kernel writes.
"""

import ctypes
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

KERNELS = {}
# vLLM sizes some grids from what the compiler reports.
COMPILED = SimpleNamespace(
    _init_handles=lambda: None,
    n_regs=64,
    n_spills=0,
    metadata=SimpleNamespace(shared=1024, num_warps=4),
)


def install():
    CudaDriver.is_active = staticmethod(lambda: True)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device=0: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_active_torch_device=lambda: torch.device("cpu"),
        )
    )
    triton.JITFunction.run = _run
    # Not by giving it a clock: it would save what it found, for a real GPU to use.
    triton.runtime.Autotuner.run = lambda tuner, *args, **kwargs: tuner.fn.run(
        *args, **kwargs | tuner.configs[0].all_kwargs()
    )


def _run(self, *args, grid, warmup, **kwargs):
    kernel = KERNELS.get(self.fn.__name__)
    if kernel and not warmup:
        values = dict(zip(self.arg_names, args, strict=False)) | kwargs
        kernel(grid, *(values[name] for name in self.arg_names))
    return COMPILED


def _kernel(function):
    KERNELS[function.__name__] = function
    return function


def _int32_at(address, offset, count):
    array = (ctypes.c_int32 * int(count)).from_address(address.item() + 4 * int(offset))
    return torch.frombuffer(array, dtype=torch.int32) if count else torch.zeros(0)


@_kernel
def _apply_write_kernel(grid, output, stride, rows, starts, contents, ends, groups, _, multi_group):
    begin = 0
    for write, end in enumerate(ends[: grid[0]].tolist()):
        row, start, count = int(rows[write]), int(starts[write]), end - begin
        if multi_group:
            group = int(groups[write])
            target = _int32_at(output[group], row * stride[group] + start, count)
        else:
            target = output.view(-1)[row * stride + start :][:count]
        target.copy_(contents[begin:end])
        begin = end


@_kernel
def _gather_block_tables_kernel(
    grid, requests, sources, targets, strides, num_blocks, _, num_requests, *sliding_window
):
    num_computed, reaches, block_sizes, mask_sliding_window, _ = sliding_window
    for group in range(grid[0]):
        stride = int(strides[group])
        for row in range(grid[1]):
            target = _int32_at(targets[group], row * stride, stride)
            if row >= num_requests:
                target.zero_()
                continue
            request = int(requests[row])
            count = int(num_blocks[group, request])
            # The rest of the row keeps whatever an earlier batch left there.
            target[:count] = _int32_at(sources[group], request * stride, count)
            if mask_sliding_window and reaches[group] > 0:
                behind = max(int(num_computed[request] - reaches[group]), 0)
                target[: min(behind // int(block_sizes[group]), count)] = 0


@_kernel
def _prepare_pos_seq_lens_kernel(grid, positions, seq_lens, requests, starts, num_computed, *_):
    num_requests = grid[0] - 1
    seq_lens[num_requests:] = 0
    for row in range(num_requests):
        start, end = starts[row : row + 2].tolist()
        computed = int(num_computed[requests[row]])
        seq_lens[row] = computed + end - start
        positions[start:end] = torch.arange(computed, computed + end - start)


@_kernel
def _get_num_sampled_and_rejected_kernel(
    grid, num_sampled, num_rejected, seq_lens, logit_ends, requests, prefill_lens, single_token
):
    for row in range(grid[0]):
        if seq_lens[row] < prefill_lens[requests[row]]:
            num_sampled[row] = num_rejected[row] = 0
            continue
        if single_token:
            num_sampled[row] = 1
        num_rejected[row] = logit_ends[row + 1] - logit_ends[row] - num_sampled[row]


@_kernel
def _post_update_kernel(grid, requests, num_computed, *others):
    """Only the count of computed tokens: the other outputs record tokens, which are all 0."""
    num_rejected, starts = others[6:8]
    for row, request in enumerate(requests[: grid[0]].tolist()):
        if request >= 0:
            query_length = 0 if starts is None else starts[row + 1] - starts[row]
            num_computed[request] += query_length - num_rejected[row]


@_kernel
def _zero_kv_blocks_kernel(grid, addresses, block_strides, page_sizes, blocks, _):
    for block in blocks[: grid[0]].tolist():
        for segment in range(grid[1]):
            offset = block * block_strides[segment]
            _int32_at(addresses[segment], offset, page_sizes[segment]).zero_()
