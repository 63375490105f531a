"""Plain-torch versions of the `torch.ops._C` kernels that vLLM's CPU runner calls.

Signatures follow `vllm/_cpu_ops.py`. `requests` maps each row of the batch to the request's row
in the runner's state, and `starts` holds each row's offset into the batch's tokens.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_KERNELS: list[Callable[..., Any]] = []


def install_kernels() -> None:
    for kernel in _KERNELS:
        setattr(torch.ops._C, kernel.__name__, kernel)
    # These activations look their kernel up when built, though only their native form is run.
    for name in ("gelu_new", "gelu_fast", "gelu_quick"):
        setattr(torch.ops._C, name, None)


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    _KERNELS.append(function)
    return function


def _spans(requests: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request with the start and stop of its tokens in the batch."""
    offsets = starts.tolist()
    return zip(requests.tolist(), offsets, offsets[1:], strict=False)


def _query_lens(requests: Tensor, starts: Tensor) -> Tensor:
    return starts[: len(requests) + 1].diff()


@_kernel
def init_cpu_memory_env(nodes: list[int]) -> None:
    """Leave NUMA placement to the operating system."""


@_kernel
def gather_block_table_cpu(
    table: Tensor, out: Tensor, requests: Tensor, num_blocks: Tensor, num_padded: int
) -> None:
    owned = torch.arange(table.shape[1]) < num_blocks[requests, None]
    out[: len(requests)] = table[requests] * owned


@_kernel
def compute_slot_mapping_cpu(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    pad_slot: int,
) -> None:
    slots.fill_(pad_slot)
    if enabled:
        owners = requests.repeat_interleave(_query_lens(requests, starts))
        positions = positions[: len(owners)]
        blocks = table[owners, positions // block_size].long()
        slots[: len(owners)] = blocks * block_size + positions % block_size


@_kernel
def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_tokens: Tensor,
    requests: Tensor,
    starts: Tensor,
    all_tokens: Tensor,
    prefill_lens: Tensor,
    num_computed: Tensor,
) -> None:
    for request, start, stop in _spans(requests, starts):
        prompt = all_tokens[request, int(num_computed[request]) : int(prefill_lens[request])]
        if len(prompt):
            input_ids[start:stop] = all_tokens[request, int(num_computed[request]) :][
                : stop - start
            ]
            ahead = prompt[stop - start :][: len(next_tokens)]
            next_tokens[:, request] = functional.pad(ahead, (0, len(next_tokens) - len(ahead)))


@_kernel
def prepare_pos_seq_lens_cpu(
    requests: Tensor, starts: Tensor, num_computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    query_lens, computed = _query_lens(requests, starts), num_computed[requests]
    seq_lens.zero_()
    seq_lens[: len(requests)] = computed + query_lens
    shifts = (computed - starts[: len(requests)]).repeat_interleave(query_lens)
    positions[: len(shifts)] = torch.arange(len(shifts)) + shifts


@_kernel
def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    *drafts: object,
) -> Tensor:
    """vLLM refuses speculative decoding on this runner, so there are no drafts to combine."""
    last = starts[1 : len(requests) + 1].long() - 1
    decoding = seq_lens[: len(requests)] > prefill_lens[requests]
    input_ids[last[decoding]] = last_sampled[requests[decoding]].flatten().to(input_ids.dtype)
    return last


@_kernel
def post_update_cpu(
    requests: Tensor,
    num_computed: Tensor,
    last_sampled: Tensor,
    bin_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor | None,
    all_tokens: Tensor,
    total_lens: Tensor,
) -> None:
    # NumPy views, because it reads and writes single elements far faster than torch.
    computed, last, history, lens = (
        state.numpy() for state in (num_computed, last_sampled, all_tokens, total_lens)
    )
    advances = -num_rejected if starts is None else _query_lens(requests, starts) - num_rejected
    for request, tokens, count, advance in zip(
        requests.tolist(), sampled.tolist(), num_sampled.tolist(), advances.tolist(), strict=True
    ):
        if request < 0:
            continue
        computed[request] += advance
        for token in tokens[:count]:
            last[request] = token
            # An async scheduler can run one step past a request that has filled the context.
            history[request, lens[request] : lens[request] + 1] = token
            lens[request] += 1
            if bin_counts is not None:
                bin_counts[request, token] += 1


@_kernel
def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int, starts: Tensor, requests: Tensor, num_computed: Tensor, all_tokens: Tensor
) -> Tensor:
    targets = torch.zeros(num_tokens, dtype=torch.int64)
    for request, start, stop in _spans(requests, starts):
        following = all_tokens[request, int(num_computed[request]) + 1 :][: stop - start]
        targets[start : start + len(following)] = following
    return targets


@_kernel
def gumbel_sample_cpu(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    tokens = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if temperature := float(temperatures[request]):
            # Noise depends on the seed and position alone, so the batch cannot change a sample.
            noise = np.random.default_rng([int(seeds[request]) % 2**64, int(positions[row])])
            scores = logits[row].double() / (temperature if apply_temperature else 1.0)
            waits = torch.from_numpy(noise.standard_exponential(len(scores)))
            tokens[row] = (scores - waits.log()).argmax()
    return tokens


@_kernel
def apply_logit_bias_cpu(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed_ids: Tensor,
    num_biased: Tensor,
    biased_ids: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    may_restore_stops: Tensor,
    stop_ids: Tensor,
    any_may_restore: bool,
) -> None:
    for scores, request, position in zip(logits, requests.tolist(), positions, strict=False):
        if len(allowed := allowed_ids[request, : num_allowed[request]]):
            kept = scores[allowed]
            scores.fill_(-torch.inf)[allowed] = kept
        scores[biased_ids[request, : num_biased[request]]] += biases[request, : num_biased[request]]
        if position + 1 < min_lens[request]:
            stops = stop_ids[request, : num_stops[request]]
            stops = stops[(stops >= 0) & (stops < len(scores))]
            kept = scores[stops]
            scores[stops] = -torch.inf
            # A finished grammar allows nothing but a stop token, whatever min_tokens says.
            if may_restore_stops[request] and scores.max() == -torch.inf:
                scores[stops] = kept


@_kernel
def prepack_moe_weight(weight: Tensor, out: Tensor, isa: str) -> None:
    out.copy_(weight)


def _swiglu_oai(x: Tensor) -> Tensor:
    gate, up = x[:, ::2].clamp(max=7.0), x[:, 1::2].clamp(-7.0, 7.0)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def _gated(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: activation(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


_EXPERT_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": _gated(functional.silu),
    "gelu": _gated(functional.gelu),
    "gelu_tanh": _gated(lambda x: functional.gelu(x, approximate="tanh")),
    "swigluoai": _swiglu_oai,
    "relu2_no_mul": lambda x: x.relu().square(),
}


@_kernel
def cpu_fused_moe(
    out: Tensor,
    tokens: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    experts: Tensor,
    skip_weights: bool,
    activation: str,
    isa: str,
) -> None:
    total = torch.zeros(out.shape)
    for expert in experts.unique().tolist():
        rows, choices = (experts == expert).nonzero(as_tuple=True)
        x = functional.linear(
            tokens[rows], up[expert], None if up_bias is None else up_bias[expert]
        )
        x = _EXPERT_ACTIVATIONS[activation](x)
        x = functional.linear(x, down[expert], None if down_bias is None else down_bias[expert])
        total.index_add_(0, rows, x.float() * (1 if skip_weights else weights[rows, choices, None]))
    out.copy_(total)
