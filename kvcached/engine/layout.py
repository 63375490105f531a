"""Reads our geometry from vLLM's plan, and holds vLLM's views against it."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from kvcached.engine.support import refuse
from kvcached.errors import Unsupported
from kvcached.memory.geometry import Segment


def read_segments(config: Any, layout: Any) -> tuple[Segment, ...]:
    """The segments of a KVCacheConfig. A block id must name the same bytes in every group."""
    if not layout.is_block_compact:
        raise refuse(f"the KV cache layout {layout.name}, which scatters a block")
    groups = config.kv_cache_groups
    group_of = {name: index for index, group in enumerate(groups) for name in group.layer_names}
    placed = sorted(
        {
            (
                0 if layout.is_block_outermost else tensor.offset + index * tensor.layer_stride,
                tensor.block_stride,
                tensor.size,
                group_of[name],
            )
            for tensor in config.kv_cache_tensors
            for index, name in enumerate(tensor.layers)
        }
    )
    for low, high in pairwise(placed):
        (offset, stride, size, _), (next_offset, next_stride, next_size, _) = low, high
        aliased = (offset, stride) == (next_offset, next_stride)
        if size != next_size or not (aliased or offset + config.num_blocks * stride <= next_offset):
            one, other = (
                f"group {group} has blocks of {groups[group].block_size} tokens and {stride} bytes "
                f"from offset {offset} of {size}"
                for offset, stride, size, group in (low, high)
            )
            raise Unsupported(
                f"kvcached needs a block id to name the same bytes in every KV cache group, but "
                f"{one}, and {other}. Try --disable-hybrid-kv-cache-manager."
            )
    return tuple(dict.fromkeys(Segment(offset, stride) for offset, stride, _, _ in placed))


def check_views(views: Mapping[str, Any], address: int, size: int) -> None:
    for name, view in views.items():
        last = sum(
            (length - 1) * step for length, step in zip(view.shape, view.stride(), strict=True)
        )
        start = view.data_ptr()
        if start < address or start + (last + 1) * view.element_size() > address + size:
            raise Unsupported(
                f"vLLM gave layer {name} a KV cache that lies outside kvcached's reservation, "
                "so it could not be shared. Unset ENABLE_KVCACHED for this model."
            )
