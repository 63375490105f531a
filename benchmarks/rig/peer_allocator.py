"""Times the allocator of ovg-project/kvcached: `peer_allocator.py FOLDER REPEATS BYTES...`.

It has our import name, so this runs as a script, in a process of its own. It does not zero memory.
"""

import json
import os
import sys
import time

LAYERS, HEADS, HEAD_SIZE, BLOCK_TOKENS, BLOCKS = 32, 8, 128, 16, 16384
CELL_BYTES = HEADS * HEAD_SIZE * 2
BLOCK_BYTES = LAYERS * 2 * BLOCK_TOKENS * CELL_BYTES


def main(folder, repeats, *sizes):
    # Keep our package out: torch would load its entry point, and an editable install has a hook.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    sys.meta_path[:] = [each for each in sys.meta_path if "kvcached" not in type(each).__module__]
    sys.path.insert(0, folder)
    import torch
    from kvcached.integration.vllm import interfaces as peer

    torch.cuda.set_device(0)
    peer.init_kvcached(is_worker=True, device="cuda:0")
    shape = 2, BLOCKS, BLOCK_TOKENS, HEADS, HEAD_SIZE
    tensors = peer.alloc_kv_cache(shape, BLOCK_TOKENS, torch.bfloat16, "cuda:0", LAYERS)
    manager = peer.get_kv_cache_manager(BLOCKS, BLOCK_TOKENS, CELL_BYTES, LAYERS)

    def once(size):
        began = time.perf_counter()
        ids = manager.alloc(size // BLOCK_BYTES)
        torch.cuda.synchronize()
        taken = time.perf_counter() - began
        assert ids and manager.get_mapped_memory_size() >= size
        manager.free(ids)
        manager.trim()
        return 1000 * taken

    once(BLOCK_BYTES)
    times = [[once(int(size)) for _ in range(int(repeats))] for size in sizes]
    print("RESULT", json.dumps(times), flush=True)
    del tensors
    peer.shutdown_kvcached()


if __name__ == "__main__":
    main(*sys.argv[1:])
