"""Streams and events that wait for nothing, and CUDA graphs that replay the mocked kernels."""

from contextlib import contextmanager

import torch


class Inert:
    def __init__(self, *args, **kwargs):
        pass

    def query(self):
        return True

    def synchronize(self):
        pass


class Event(Inert):
    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def elapsed_time(self, other):
        return 1.0


class Stream(Inert):
    cuda_stream = 1
    device = torch.device("cpu")
    device_index = 0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        return event or Event()


class Graph(Inert):
    capturing = None
    counts = None

    def capture_begin(self, pool=None, **options):
        self._kernels = []
        Graph.capturing = self

    def capture_end(self):
        Graph.capturing = None
        self.counts["captured"] += 1

    def replay(self):
        self.counts["replayed"] += 1
        for kernel in self._kernels:
            kernel()

    def reset(self):
        self._kernels = []


@contextmanager
def capture(cuda_graph, pool=None, stream=None, **options):
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


def launch(kernel):
    """Run `kernel` now or, during a capture, at each replay."""
    if Graph.capturing:
        Graph.capturing._kernels.append(kernel)
    else:
        kernel()
