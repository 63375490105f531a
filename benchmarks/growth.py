"""Growing a KV cache of 32 layers to 16 GiB, zeroed, against mapping 2 MiB per layer at a time."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.rig.devices import SimulatedH100
from benchmarks.rig.models import LLAMA_8B, is_rehearsal
from benchmarks.rig.report import OURS, Figure, by_column
from kvcached.memory.backing import Backing
from kvcached.memory.chunks import Chunks
from kvcached.memory.device import cuda_device, host_device
from kvcached.memory.geometry import Geometry
from kvcached.sizes import GiB, MiB
from tests.support.remote import remote_process

SIZES = (1, 4, 16)
CAPACITY = 56 * GiB
"""What this model has of an 80 GiB device. Chunks are at most an eightieth of it."""
FINE, GRADUAL = "2 MiB per layer", "kvcached, as demand creeps up"
PEER_LAYOUTS = {"peer, per layer": "false", "peer, layers adjacent": "true"}


def _ends(way, smallest, capacity, blocks):
    chunks = Chunks(smallest, capacity)
    if way == FINE:
        return range(2 * smallest, blocks + 1, smallest)
    ends = []
    while chunks.end < blocks:
        goal = blocks if way == OURS else min(blocks, chunks.end + chunks.step(chunks.end))
        ends += chunks.push(goal, contended=False)
    return ends


def _grow(size, repeats):
    """Milliseconds for each way and repeat. Runs in a process of its own."""
    backend = (host_device() if is_rehearsal() else cuda_device(0)).backend
    block = LLAMA_8B.shape.block_bytes
    strides = [block // LLAMA_8B.layers] * LLAMA_8B.layers
    geometry = Geometry.packed(strides, CAPACITY // block, 2 * MiB)
    backing, smallest = Backing(backend, geometry, os.eventfd(0)), geometry.smallest_chunk

    def wait():
        assert backing.wait(120)
        backing.poll()
        assert not backing.error, backing.error

    def once(way):
        began = time.perf_counter()
        backing.grow(_ends(way, smallest, geometry.capacity, size // block))
        wait()
        taken = time.perf_counter() - began
        assert backing.reservation.backed_bytes >= size - 64 * MiB
        backing.shrink(smallest)
        wait()
        return 1000 * taken

    backing.grow([smallest])
    wait()
    return [{way: once(way) for way in (OURS, GRADUAL, FINE)} for _ in range(repeats)]


def _peer(folder, contiguous, sizes, repeats):
    script = Path(__file__).with_name("rig") / "peer_allocator.py"
    command = [sys.executable, "-P", script, folder, str(repeats), *map(str, sizes)]
    env = os.environ | {"KVCACHED_CONTIGUOUS_LAYOUT": contiguous}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=120)
    if done.returncode:
        raise SystemExit(f"The peer's allocator in {folder} failed:\n{done.stdout}")
    return json.loads(done.stdout.rpartition("RESULT")[2].splitlines()[0])


def _figure(measure, size, samples):
    figure = Figure(measure, f"{size / GiB:g} GiB", samples)
    target = 4 if size == 16 * GiB else None
    figure.compare("2 MiB ÷ at once", FINE, OURS, at_least=target)
    return figure.compare("2 MiB ÷ creeping", FINE, GRADUAL, at_least=target)


def run(options):
    sizes = [int(size * options.scale * GiB) for size in options.sweep(SIZES)]
    repeats = len(options.seeds(3))
    if not options.gpu:
        for latencies in ("H100", "A100"):
            with SimulatedH100(latencies) as gpu, remote_process(**gpu.driver.env) as call:
                for size in sizes:
                    samples = by_column(call(_grow, size, repeats))
                    yield _figure(f"Growth, ms, {latencies} latencies", size, samples)
        return
    with remote_process() as call:
        ours = [by_column(call(_grow, size, repeats)) for size in sizes]
    yield from map(_figure, ["Growth, ms"] * len(sizes), sizes, ours)
    for name, contiguous in PEER_LAYOUTS.items() if options.peer else ():
        times = _peer(options.peer, contiguous, sizes, repeats)
        for size, samples, theirs in zip(sizes, ours, times, strict=True):
            samples[name] = theirs
            yield _figure("Growth, ms", size, samples)
