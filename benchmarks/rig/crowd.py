"""Idle tenants of the Python API, each in a process of its own."""

import multiprocessing
import time
from contextlib import ExitStack, contextmanager

import kvcached

_context = multiprocessing.get_context("spawn")


@contextmanager
def crowd(count, device, spare_blocks=0, block_bytes=1):
    """Yield a function that gives the CPU seconds that they have used together.

    Each keeps `spare_blocks` backed and free, for a neighbour to ask for.
    """
    with ExitStack() as stack:
        pids, pipes = [], []
        for seat in range(count):
            pipe, theirs = _context.Pipe()
            args = theirs, f"idle{seat}", device, spare_blocks, block_bytes
            (process := _context.Process(target=_idle, args=args, daemon=True)).start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            pids.append(process.pid)
            pipes.append(pipe)
        for pipe in pipes:
            pipe.recv()
        # As clock_getcpuclockid(3) makes the id of a process's clock.
        yield lambda: sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def _idle(pipe, name, device, spare_blocks, block_bytes):
    with kvcached.Tenant(name, device) as tenant:
        if spare_blocks:
            pool = tenant.block_pool(spare_blocks, block_bytes)
            pool.free(pool.alloc(spare_blocks))
        pipe.send(None)
        pipe.recv()
