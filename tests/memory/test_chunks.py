"""Geometry, chunks and the memory behind them."""

import os
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcached.memory.backing import Backing
from kvcached.memory.chunks import Chunks
from kvcached.memory.device import cuda_device, host_device
from kvcached.memory.geometry import Geometry, Segment
from tests.support.fake_driver import GRANULE
from tests.support.memory import bytes_at

CAPACITY = 200


def geometry_of(strides, granule, capacity=CAPACITY):
    return Geometry.packed(strides, capacity, granule)


some_strides = st.lists(st.integers(1, 10_000), min_size=1, max_size=4)


@given(some_strides, st.integers(0, 10**7))
def test_blocks_within_a_size_are_the_most_that_fit(strides, size):
    geometry = geometry_of(strides, 4096)
    blocks = geometry.blocks_within(size)
    assert geometry.bytes_for(blocks) <= size
    assert blocks == CAPACITY or geometry.bytes_for(blocks + 1) > size


def test_overlapping_segments_are_refused():
    with pytest.raises(ValueError, match="overlaps"):
        Geometry((Segment(0, 4096), Segment(8192, 4096)), 3, 4096)


@given(st.integers(1, 64), st.lists(st.tuples(st.integers(1, 20_000), st.booleans())))
def test_no_large_chunk_is_more_than_a_tenth_of_what_was_asked_for(smallest, growth):
    chunks = Chunks(smallest, capacity=10**6)
    for more, contended in growth:
        start = chunks.end
        ends = chunks.push(start + more, contended=contended)
        assert ends[-1] == chunks.end == start + more
        sizes = [high - low for low, high in pairwise([start, *ends])]
        assert all(0 < size < max(4 * smallest, chunks.end // 10) + smallest for size in sizes)
        if contended:
            assert sizes[-1] < 2 * smallest


@pytest.mark.parametrize("first_demand", [100, 6000])
def test_a_tenant_that_is_alone_fills_its_room_in_a_few_chunks_of_bounded_size(first_demand):
    chunks, ends = Chunks(32, capacity=32_000), [32]
    chunks.room_alone = 32_000
    for demand in range(first_demand, 32_000, 500):
        ends += chunks.push(chunks.goal(demand), contended=False)
    assert len(ends) <= 13
    assert all(high - low <= max(1000, min(low // 2, 4000)) for low, high in pairwise(ends))


def test_growing_bit_by_bit_takes_few_chunks():
    chunks, pushed = Chunks(32, capacity=32_000), 0
    while chunks.end < 32 * 256:
        pushed += len(chunks.push(chunks.end + chunks.step(chunks.end), contended=False))
    assert pushed < 256 / 4.5


@given(some_strides, st.lists(st.tuples(st.integers(1, CAPACITY), st.booleans()), max_size=12))
def test_blocks_keep_their_bytes_and_new_ones_are_zero_as_chunks_come_and_go(strides, moves):
    backend, notify = host_device().backend, os.eventfd(0)
    geometry = geometry_of(strides, backend.granule)
    backing, filled = Backing(backend, geometry, notify), 0
    os.close(notify)
    for count, wait in moves:
        if count > backing.planned:
            backing.grow([count])
        else:
            backing.shrink(max(end for end in (0, *backing.ends) if end <= min(count, filled)))
            filled = backing.ready
        if not wait:
            continue
        assert backing.wait(30)
        backing.poll()
        assert backing.ready == backing.planned
        assert backing.reservation.backed_bytes == geometry.bytes_for(backing.ready)
        for mark, (offset, stride) in enumerate(geometry.segments, 1):
            data = bytes_at(backing.reservation, offset, backing.ready * stride)
            assert (data[: filled * stride] == mark).all()
            assert not data[filled * stride :].any()
            data[:] = mark
        filled = backing.ready


def test_growth_stops_at_the_first_chunk_that_does_not_fit(driver):
    driver.load()
    driver.set_outsider(driver.capacity - 10 * GRANULE)
    notify = os.eventfd(0)
    backing = Backing(cuda_device(0).backend, geometry_of([GRANULE, GRANULE], GRANULE), notify)
    os.close(notify)
    backing.grow([2, 4, 9, 10])
    backing.wait(30)
    backing.poll()
    assert (backing.ready, driver.mappings()) == (4, 4)
    assert "OUT_OF_MEMORY" in backing.error
    backing.shrink(4)
    backing.grow([5])
    backing.wait(30)
    backing.poll()
    assert (backing.ready, backing.error) == (5, "")
