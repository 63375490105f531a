"""A CuPy job that takes its memory from the ledger, beside whatever is serving on GPU 0.

pip install ".[cupy]" && python examples/cupy_job.py
"""

import cupy

import kvcached


def main() -> None:
    with kvcached.Tenant("cupy-job", "cuda:0", limit="4GiB") as tenant:
        cupy.cuda.set_allocator(kvcached.cupy_allocator(tenant))
        points = cupy.random.default_rng(0).random((2, 100_000_000), dtype=cupy.float32)
        inside = int(((points * points).sum(axis=0) < 1).sum())
        print(f"pi is about {4 * inside / points.shape[1]:.3f}, in {tenant.used_bytes >> 20} MiB")
        del points
        print(f"after trim: {kvcached.trim('cupy-job')[0].used_bytes >> 20} MiB")
        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)


if __name__ == "__main__":
    main()
