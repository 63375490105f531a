"""Paged attention in plain torch.

It reads single tokens of the `[blocks, heads, block_size, 2 * head_size]` view by their strides.
So any layout works, and nothing is touched but tokens that a request has written: the rest of the
cache may be unbacked, or hold NaN.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

# These bound a tile's temporaries, so that they stay in the processor's cache.
MAX_TILE_QUERIES = 128
MAX_TILE_KEYS = 4096


@dataclass(frozen=True)
class Span:
    """Consecutive queries of one request, and the keys that any of them sees."""

    request: int
    first_token: int
    queries: range
    keys: range


@dataclass(frozen=True)
class Tile:
    """Spans with equally many queries, attended to in one batched product."""

    tokens: Tensor  # [spans * queries], indices into the batch
    rows: Tensor  # [spans, kv_heads, keys], indices into `_rows(cache)`
    distance: Tensor  # [spans, 1, 1, queries, keys], from each key to each query
    hidden: Tensor | None  # broadcasts to `distance`; None when every query sees every key


def _row_stride(cache: Tensor) -> int:
    return math.gcd(*cache.stride()[:3])


def _rows(cache: Tensor) -> Tensor:
    """The cache's memory as a matrix in which each head of each token is some row."""
    stride = _row_stride(cache)
    last = sum(
        (size - 1) * step for size, step in zip(cache.shape[:3], cache.stride(), strict=False)
    )
    return cache.as_strided((last // stride + 1, cache.shape[3]), (stride, 1))


@dataclass
class Batch:
    """One step's attention metadata for one KV cache group."""

    starts: list[int]
    seq_lens: list[int]
    block_table: Tensor
    causal: bool = True
    _tiles: dict[object, list[Tile]] = field(default_factory=dict)

    @cached_property
    def uncached(self) -> "Batch":
        """The same step, over a cache in which block `i` is the step's token `i`."""
        table = torch.tensor(self.starts[:-1])[:, None] + torch.arange(max(self.seq_lens))
        return Batch(self.starts, self.seq_lens, table, self.causal)

    def tiles(self, cache: Tensor, window: int | None) -> list[Tile]:
        """The work for one layer, planned once for all layers that are alike."""
        key = (window, cache.shape, cache.stride())
        if key not in self._tiles:
            self._tiles[key] = [self._tile(spans, cache, window) for spans in self._group(window)]
        return self._tiles[key]

    def _spans(self, window: int | None) -> Iterator[Span]:
        for request, seq_len in enumerate(self.seq_lens):
            start, stop = self.starts[request : request + 2]
            for token in range(start, stop, MAX_TILE_QUERIES):
                first = seq_len - (stop - token)
                queries = range(first, min(first + MAX_TILE_QUERIES, seq_len))
                oldest = max(0, first - window + 1) if window else 0
                end = queries.stop if self.causal else seq_len
                yield Span(request, token, queries, range(oldest, end))

    def _group(self, window: int | None) -> Iterator[list[Span]]:
        def shape(span: Span) -> tuple[int, int]:
            # Key counts within a factor of two, which bounds the padding.
            return len(span.queries), max(len(span.keys), 64).bit_length()

        for (queries, key_bits), alike in groupby(sorted(self._spans(window), key=shape), shape):
            spans = list(alike)
            count = max(1, min(MAX_TILE_KEYS >> key_bits, MAX_TILE_QUERIES // queries))
            for index in range(0, len(spans), count):
                yield spans[index : index + count]

    def _tile(self, spans: list[Span], cache: Tensor, window: int | None) -> Tile:
        request, first_token, first_query, first_key, last_key = torch.tensor(
            [(s.request, s.first_token, s.queries[0], s.keys[0], s.keys[-1]) for s in spans]
        ).T[..., None]
        steps = torch.arange(len(spans[0].queries))
        keys = first_key + torch.arange(max(len(span.keys) for span in spans))
        distance = ((first_query + steps)[:, :, None] - keys[:, None, :]).int()[:, None, None]
        hidden = distance < 0 if self.causal else (keys > last_key)[:, None, None, None]
        if window:
            hidden = hidden | (distance.abs() >= window)

        # Padding repeats a span's last key, which is surely backed and written.
        keys = keys.minimum(last_key)
        _, heads, block_size, _ = cache.shape
        block_step, head_step, token_step = (s // _row_stride(cache) for s in cache.stride()[:3])
        blocks = self.block_table[request, keys // block_size].long()
        rows = blocks * block_step + keys % block_size * token_step
        return Tile(
            tokens=(first_token + steps).flatten(),
            rows=rows[:, None] + torch.arange(heads)[:, None] * head_step,
            distance=distance,
            hidden=hidden if hidden.any() else None,
        )


class BatchBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Abstract in the base class, so it has to be named here.
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        step = common_attn_metadata
        starts, seq_lens = step.query_start_loc.tolist(), step.seq_lens.tolist()
        return Batch(starts, seq_lens, step.block_table_tensor, step.causal)


class TorchAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes).float()
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = logits_soft_cap
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks
        self.attn_type = attn_type

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        entries = torch.cat([key, value], -1)[: len(slot_mapping)].to(kv_cache.dtype)
        if (slot_mapping < 0).any():
            entries, slot_mapping = entries[slot_mapping >= 0], slot_mapping[slot_mapping >= 0]
        block_size = kv_cache.shape[2]
        kv_cache[slot_mapping // block_size, :, slot_mapping % block_size] = entries

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # A profiling run, before there is a cache.
            return output.zero_()
        if self.attn_type in ("encoder", "encoder_only"):
            # These have no cache. The step's own keys stand in for one, a token to a block.
            kv_cache = torch.cat([key, value], -1)[:, :, None]
            attn_metadata = attn_metadata.uncached
        rows = _rows(kv_cache)
        for tile in attn_metadata.tiles(kv_cache, self.sliding_window):
            entries = rows.index_select(0, tile.rows.flatten()).view(*tile.rows.shape, -1)
            result = self._attend(tile, query.index_select(0, tile.tokens).float(), entries.float())
            output.index_copy_(0, tile.tokens, result.to(output.dtype))
        return output

    def _attend(self, tile: Tile, query: Tensor, entries: Tensor) -> Tensor:
        spans, kv_heads, keys, _ = entries.shape
        size, group = self.head_size, self.num_heads // kv_heads
        query = query.view(spans, -1, self.num_heads, size).transpose(1, 2) * self.scale
        scores = query.reshape(spans, kv_heads, -1, size) @ entries[..., :size].mT
        scores = scores.view(spans, kv_heads, group, -1, keys)
        if cap := self.logits_soft_cap:
            scores.div_(cap).tanh_().mul_(cap)
        if self.alibi_slopes is not None:
            scores -= self.alibi_slopes.view(kv_heads, group, 1, 1) * tile.distance.abs()
        if tile.hidden is not None:
            scores.masked_fill_(tile.hidden, -torch.inf)
        weights = scores.softmax(-1)
        if self.sinks is not None:
            # A sink is one more logit in the softmax, with no value behind it.
            sinks = self.sinks.float().view(kv_heads, group, 1, 1)
            weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks)
        result = weights.view(spans, kv_heads, -1, keys) @ entries[..., size:]
        return (
            result.view(spans, self.num_heads, -1, result.shape[-1]).transpose(1, 2).flatten(0, 1)
        )


class TorchAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes = [torch.float32, torch.bfloat16, torch.float16]  # noqa: RUF012

    @staticmethod
    def get_name() -> str:
        # vLLM looks the name up in its own enum of backends.
        return "CPU_ATTN"

    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(1)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return tuple(KVCacheLayout)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True
