"""The Python API's block pool beside vLLM's, and how fast the package and kvctl start. CPU."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import kvcached


def alloc_and_free(blocks):
    """Microseconds for 16 blocks, with half of each pool in use."""
    from vllm.v1.core.block_pool import BlockPool

    with kvcached.Tenant(device="cpu") as tenant:
        ours, stock = tenant.block_pool(blocks, 64), BlockPool(blocks, True, 16)
        ours.alloc(blocks // 2)
        stock.get_new_blocks(blocks // 2)
        calls = (
            lambda: ours.free(ours.alloc(16)),
            lambda: stock.free_blocks(stock.get_new_blocks(16)),
        )
        rounds = [[timeit.timeit(call, number=50_000) / 0.05 for call in calls] for _ in range(9)]
    return map(statistics.median, zip(*rounds, strict=True))


def seconds(*command):
    def once():
        began = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(11))


def main():
    kvctl = Path(sys.executable).with_name("kvctl")
    with kvcached.Tenant(device="cpu"):
        print(f"python alone       {seconds(sys.executable, '-c', 'pass'):.3f} s")
        print(f"import kvcached    {seconds(sys.executable, '-c', 'from kvcached import *'):.3f} s")
        print(f"kvctl list         {seconds(kvctl, 'list'):.3f} s")
        print(f"kvctl list --json  {seconds(kvctl, 'list', '--json'):.3f} s")
    for blocks in (10**3, 10**6):
        ours, stock = alloc_and_free(blocks)
        print(f"{blocks:8} blocks: {ours:.2f} µs, vLLM's pool {stock:.2f} µs, {ours / stock:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["KVCACHED_DIR"]:
        main()
