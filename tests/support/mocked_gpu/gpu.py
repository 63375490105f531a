"""What a test can set on the mocked GPU, and read from it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ..fake_driver import FakeDriver
from .allocator import CachingAllocator
from .runtime import Runtime

NAME = "NVIDIA H100 80GB HBM3"
CAPABILITY = (9, 0)


@dataclass
class MockedGpu:
    """Fields may be changed at any time.

    activation_bytes: What a forward pass of the largest batch takes; smaller ones take a share.
    weight_bytes: What a model takes, if not its true size.
    steps_queue_work: Whether a forward pass forbids unmapping until the device is synchronised.
    on_profile: Called during the profiling pass, while the activations are held.
    on_attention: Called with an `AttentionCall` for each layer of each pass, replays included.
    memory_fractions: Each value given to `set_per_process_memory_fraction`.
    graphs: How many CUDA graphs were "captured" and "replayed".
    """

    driver: FakeDriver
    activation_bytes: int = 64 * 2**20
    weight_bytes: int | None = None
    steps_queue_work: bool = False
    on_profile: Callable | None = None
    on_attention: Callable | None = None
    memory_fractions: list = field(default_factory=list)
    graphs: Counter = field(default_factory=Counter)

    def __post_init__(self):
        self.runtime = Runtime(self.driver)
        self.allocator = CachingAllocator(self.runtime)
