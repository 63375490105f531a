"""Attention and linear against their definitions. The checks run in the child process."""

import ctypes
import mmap
import random
from itertools import accumulate

import pytest

pytestmark = pytest.mark.engine

HEADS, KV_HEADS, SIZE, BLOCK, BLOCKS, LAYERS = 4, 2, 64, 16, 96, 2
# (tokens already cached, new tokens): decodes of unlike lengths, a chunk and a long prefill.
REQUESTS = [(0, 1), (5, 1), (47, 1), (200, 1), (33, 20), (0, 150)]


def guarded_cache(layout, owned):
    """Layer 1 of a cache in `layout`: NaN in the `owned` blocks, and a fault anywhere else."""
    import torch
    from vllm.v1.kv_cache_layout import KVCacheLayout

    shape, order = (LAYERS, BLOCKS, KV_HEADS, BLOCK, 2 * SIZE), KVCacheLayout[layout].stride_order
    memory = mmap.mmap(-1, 4 * torch.Size(shape).numel())
    flat = torch.frombuffer(memory, dtype=torch.float32).fill_(torch.nan)
    cache = flat.view([shape[axis] for axis in order]).permute([order.index(i) for i in range(5)])

    def protect(tensor, access):
        address, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        assert ctypes.CDLL(None).mprotect(address, size, access) == 0

    protect(flat, 0)
    for block in owned:
        protect(cache[1, block], mmap.PROT_READ | mmap.PROT_WRITE)
    return cache[1]


def dense_attention(query, key, value, window, cap, sinks, slopes, causal=True):
    import torch

    key, value = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * 0.2
    if cap:
        scores = cap * torch.tanh(scores / cap)
    distance = torch.arange(len(key))[-len(query) :, None] - torch.arange(len(key))
    if slopes:
        scores -= torch.tensor(slopes)[:, None, None] * distance.abs()
    scores[:, (distance < 0) & causal | (distance.abs() >= (window or len(key)))] = -torch.inf
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


def attention_error(layout, window=None, cap=None, sinks=False, slopes=None):
    import torch

    from kvcached.cpu_platform.attention import Batch, TorchAttention

    torch.manual_seed(0)
    sinks = torch.randn(HEADS) + 2 if sinks else None
    free = random.Random(0).sample(range(1, BLOCKS), BLOCKS - 1)
    # Block 0 stands in wherever a request owns nothing, and is as unbacked as the free ones.
    table = torch.zeros(len(REQUESTS), 16, dtype=torch.int32)
    writes, queries, expected, starts = [], [], [], [0]
    for row, (cached, new) in enumerate(REQUESTS):
        query, (key, value) = torch.randn(new, HEADS, SIZE), torch.randn(2, cached + new, 2, SIZE)
        kept = torch.arange(max(0, cached - window + 1) if window else 0, cached + new)
        for index in (kept // BLOCK).unique():
            table[row, index] = free.pop()
        writes.append((key[kept], value[kept], table[row, kept // BLOCK] * BLOCK + kept % BLOCK))
        queries.append(query)
        expected.append(dense_attention(query, key, value, window, cap, sinks, slopes))
        starts.append(starts[-1] + new)

    cache = guarded_cache(layout, table[table > 0].tolist())
    layer = TorchAttention(HEADS, SIZE, 0.2, KV_HEADS, slopes, window, "auto", cap, sinks=sinks)
    writes.append((key[:1], value[:1], torch.tensor([-1])))  # Padding, which goes nowhere.
    for key, value, slots in writes:
        layer.do_kv_cache_update(None, key, value, cache, slots)
    batch, query = Batch(starts, [sum(request) for request in REQUESTS], table), torch.cat(queries)
    output = layer.forward(None, query, None, None, cache, batch, torch.empty_like(query))
    return float((output - torch.cat(expected)).abs().max())


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "BLHNC", "BLNHC"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 24},
        {"cap": 2.0},
        {"sinks": True, "window": 24},
        {"slopes": [0.5, 0.25, 0.125, 0.0625]},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_attention_is_exact_and_touches_only_owned_blocks(call, layout, options):
    assert call(attention_error, layout, **options) < 1e-5


def encoder_error(window, slopes):
    import torch

    from kvcached.cpu_platform.attention import Batch, TorchAttention

    torch.manual_seed(0)
    lengths = [1, 40, 40, 3, 200, 168]
    query, (key, value) = torch.randn(452, HEADS, SIZE), torch.randn(2, 452, KV_HEADS, SIZE)
    layer = TorchAttention(HEADS, SIZE, 0.2, KV_HEADS, slopes, window, attn_type="encoder_only")
    batch = Batch([0, *accumulate(lengths)], lengths, None, causal=False)
    output = layer.forward(None, query, key, value, None, batch, torch.empty_like(query))
    expected = [
        dense_attention(*request, window, None, None, slopes, causal=False)
        for request in zip(*(x.split(lengths) for x in (query, key, value)), strict=True)
    ]
    return float((output - torch.cat(expected)).abs().max())


@pytest.mark.parametrize(
    ("window", "slopes"), [(None, None), (24, None), (None, [0.5, 0.25, 0.125, 0.0625])]
)
def test_encoder_attention_looks_both_ways_within_each_request(call, window, slopes):
    assert call(encoder_error, window, slopes) < 1e-5


def linear_error(tokens):
    import torch

    from kvcached.cpu_platform.linear import widened_linear

    torch.manual_seed(0)
    x, weight, bias = (torch.randn(s).bfloat16() for s in ((tokens, 1, 512), (1200, 512), 1200))
    result = widened_linear(x, weight, bias)
    exact = x.double() @ weight.double().T + bias
    assert (result.dtype, result.shape) == (torch.bfloat16, exact.shape)
    return float((result - exact).abs().max() / exact.abs().max())


@pytest.mark.parametrize("tokens", [1, 9])
def test_widened_linear_is_exact_up_to_rounding(call, tokens):
    assert call(linear_error, tokens) < 2**-7
