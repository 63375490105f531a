"""The pool that changes size, driven at random against a plain model of it."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

pytestmark = pytest.mark.engine


class PoolMachine(RuleBasedStateMachine):
    """`memory` stands for the device: it holds each block's contents under its current id."""

    def __init__(self):
        super().__init__()
        from kvcached.engine.pool import ElasticPool

        self.pool = ElasticPool(1000, enable_caching=True, hash_block_size=16)
        self.memory, self.requests, self.cache, self.made = {}, [], [], 0
        self.pool.grow(4)

    @rule(more=st.integers(1, 12))
    def grow(self, more):
        self.pool.grow(self.pool.num_gpu_blocks + more)

    @rule(count=st.integers(1, 5), cacheable=st.booleans())
    def allocate(self, count, cacheable):
        if count > self.pool.get_num_free_blocks():
            return
        del self.cache[: max(0, count - self.pool.blank)]
        request = []
        for block in self.pool.get_new_blocks(count):
            self.made += 1
            self.memory[block.block_id] = key = self.made.to_bytes(8)
            if cacheable:
                self.pool._insert_block_hash(key, block, 16)
            request.append((block, key))
        self.requests.append(request)

    @precondition(lambda self: self.cache)
    @rule(data=st.data())
    def hit(self, data):
        key = self.cache.pop(data.draw(st.integers(0, len(self.cache) - 1)))
        block = self.pool.cached_block_hash_to_block.get_one_block(key)
        self.pool.touch([block])
        self.requests.append([(block, key)])

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def free(self, data):
        request = self.requests.pop(data.draw(st.integers(0, len(self.requests) - 1)))
        self.pool.free_blocks([block for block, _ in request])
        self.cache += [key for block, key in request if block.block_hash]

    @rule(keep=st.integers(0, 8))
    def trim(self, keep):
        self.pool.trim_cache(keep)
        del self.cache[: max(0, len(self.cache) - keep)]

    @rule(data=st.data())
    def shrink(self, data):
        size = data.draw(st.integers(self.pool.live, self.pool.num_gpu_blocks))
        del self.cache[: max(0, len(self.cache) - (size - self.pool.live))]
        for source, destination in self.pool.shrink(size):
            assert destination < size <= source
            self.memory[destination] = self.memory[source]
        self.memory = {index: key for index, key in self.memory.items() if index < size}

    @invariant()
    def every_id_is_one_block_and_is_live_or_free(self):
        pool = self.pool
        assert [block.block_id for block in pool.blocks] == list(range(pool.num_gpu_blocks))
        live = [block.block_id for request in self.requests for block, _ in request]
        free = [block.block_id for block in pool.free_block_queue.get_all_free_blocks()]
        assert sorted([0, *live, *free]) == list(range(pool.num_gpu_blocks))

    @invariant()
    def live_blocks_keep_their_contents(self):
        for request in self.requests:
            assert all(self.memory[block.block_id] == key for block, key in request)

    @invariant()
    def the_cache_is_the_hottest_blocks_in_order(self):
        queue, by_hash = self.pool.free_block_queue, self.pool.cached_block_hash_to_block
        free = queue.get_all_free_blocks()
        assert [block.block_hash for block in free] == [None] * self.pool.blank + self.cache
        assert all(self.memory[by_hash.get_one_block(key).block_id] == key for key in self.cache)
        assert sum(blocks for _, blocks in queue.ages()) == queue.cached == len(self.cache)


def run_machine(core):
    seeded = settings(derandomize=True, deadline=None, database=None, stateful_step_count=60)
    run_state_machine_as_test(PoolMachine, settings=seeded)


def test_growing_and_shrinking_lose_only_the_coldest_cache(start):
    # In an engine's process, which has vLLM imported.
    start("a").call(run_machine)
