"""Every scheduler and block pool that vLLM's tests build becomes kvcached's.

The governor, its link, the rank, the ledger and the memory are real. The tests count on having all
of their blocks from the start, so a block is one byte and the smallest chunk is the whole cache.
"""

import functools
import queue
from concurrent.futures import Future
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.scheduler import Scheduler

from kvcached.engine.pool import ElasticPool
from kvcached.engine.rank import Rank
from kvcached.engine.scheduler import ElasticScheduler
from kvcached.engine.worker import ElasticWorker
from kvcached.memory.device import host_device
from kvcached.memory.geometry import Segment
from kvcached.settings import Settings

_clean_up = ExitStack()


class WholeRank(Rank):
    def welcome(self):
        return super().welcome()._replace(smallest_chunk=self.backing.geometry.capacity)


class Executor(ElasticWorker):
    """Its own one worker, which has memory and no model."""

    uses_ray = False

    def __init__(self, blocks):
        self.kvcached_rank = rank = WholeRank(host_device(), Settings.from_environment(), "a", "a")
        _clean_up.callback(rank.close)
        rank.reserve((Segment(0, 1),), blocks)

    def collective_rpc(self, method, timeout, args, non_block):
        function = method if callable(method) else getattr(Executor, method)
        reply = Future()
        reply.set_result([function(self, *args)])
        return reply if non_block else reply.result()


class SwappedScheduler(ElasticScheduler):
    def __init__(self, vllm_config, kv_cache_config, *args, **kwargs):
        # A starved engine sleeps until a client speaks. Here the client is the caller.
        inbox = queue.Queue()
        inbox.put(None)
        core = SimpleNamespace(
            vllm_config=vllm_config,
            model_executor=Executor(kv_cache_config.num_blocks),
            input_queue=inbox,
            is_running=lambda: False,
            execute_dummy_batch=None,
            _notify_idle_state_callbacks=None,
        )
        super().__init__(vllm_config, kv_cache_config, *args, core=core, **kwargs)
        _clean_up.callback(self.kvcached.link.close)


class SwappedPool(ElasticPool):
    """For the tests that have no scheduler, and so no governor to grow their pool."""

    def __init__(self, num_gpu_blocks, *args, **kwargs):
        super().__init__(num_gpu_blocks, *args, **kwargs)
        self.grow(num_gpu_blocks)


@functools.cache
def _swapped(base):
    return (
        base
        if issubclass(base, ElasticScheduler)
        else type(base.__name__, (SwappedScheduler, base), {})
    )


# Not by name, since the tests and vLLM import these classes, and derive from them, all over.
Scheduler.__new__ = staticmethod(lambda cls, *_, **__: object.__new__(_swapped(cls)))
BlockPool.__new__ = staticmethod(
    lambda cls, *_, **__: object.__new__(SwappedPool if cls is BlockPool else cls)
)


@pytest.fixture(autouse=True)
def _close_ranks():
    with _clean_up:
        yield
