"""A small paged-attention decode loop whose KV cache is a kvcached block pool.

python examples/paged_attention.py [cpu | cuda:0]
"""

import sys

import torch
from torch.nn.functional import scaled_dot_product_attention as attention

import kvcached

LAYERS, HEADS, HEAD_SIZE, BLOCK_TOKENS, BLOCKS = 4, 4, 64, 16, 100_000
BLOCK_SHAPE = (BLOCK_TOKENS, 2, HEADS, HEAD_SIZE)


def decode(pool: kvcached.BlockPool, layers: list[torch.Tensor], tokens: int) -> float:
    """Run one sequence. Returns the largest difference from attention over plain tensors."""
    table: list[int] = []
    dense = torch.randn(LAYERS, tokens, 2, HEADS, HEAD_SIZE, device=layers[0].device)
    error = 0.0
    for position in range(tokens):
        if position % BLOCK_TOKENS == 0:
            table += pool.alloc(1)
        for layer, history in zip(layers, dense, strict=True):
            layer[table[-1], position % BLOCK_TOKENS] = history[position]
            paged = layer[table].flatten(0, 1)[: position + 1]
            query = torch.randn(HEADS, 1, HEAD_SIZE, device=layer.device)
            ours = attention(query, *paged.permute(1, 2, 0, 3))
            plain = attention(query, *history[: position + 1].permute(1, 2, 0, 3))
            error = max(error, (ours - plain).abs().max().item())
    pool.free(table)
    return error


def main(device: str = "cpu") -> None:
    with kvcached.Tenant(device=device) as tenant:
        block_bytes = torch.Size(BLOCK_SHAPE).numel() * torch.float32.itemsize
        pool = tenant.block_pool(BLOCKS, block_bytes, segments=LAYERS)
        layers = [
            torch.from_dlpack(pool.segment(index)).view(torch.float32).view(BLOCKS, *BLOCK_SHAPE)
            for index in range(LAYERS)
        ]
        print(f"addresses: {BLOCKS * block_bytes * LAYERS >> 20} MiB")
        for tokens in (40, 200):
            error = decode(pool, layers, tokens)
            print(f"{tokens} tokens: {tenant.used_bytes >> 10} KiB backed, error {error:.0e}")
        pool.trim()
        print(f"after trim: {tenant.used_bytes} bytes backed")


if __name__ == "__main__":
    main(*sys.argv[1:])
