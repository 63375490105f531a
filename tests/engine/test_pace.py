from types import SimpleNamespace

import pytest

from kvcached.engine.pace import SHORTEST, Pace

FULL = 8192


def scheduler(*, block_size=16, running=0, drafts=0, chunked=True, whole_images=False):
    return SimpleNamespace(
        scheduler_config=SimpleNamespace(
            enable_chunked_prefill=chunked, disable_chunked_mm_input=whole_images
        ),
        block_size=block_size,
        prefill_chunk_alignment=1,
        current_step=0,
        max_num_scheduled_tokens=FULL,
        running=[None] * running,
        num_spec_tokens=drafts,
    )


def cap_when_saturated(each):
    Pace(each).adjust(contended=True, full=True)
    return each.max_num_scheduled_tokens


@pytest.mark.parametrize("setting", [{"chunked": False}, {"whole_images": True}])
def test_what_must_fit_in_one_step_is_never_capped(setting):
    assert cap_when_saturated(scheduler(**setting)) == FULL


def test_a_capped_step_has_room_for_every_decode_and_a_whole_block_of_prompt():
    assert cap_when_saturated(scheduler(block_size=3000, running=500, drafts=3)) >= 500 * 4 + 3000
    assert cap_when_saturated(scheduler(running=5000, drafts=3)) == FULL


def test_a_queue_that_waits_only_for_compute_is_not_capped():
    Pace(each := scheduler()).adjust(contended=True, full=False)
    assert each.max_num_scheduled_tokens == FULL


@pytest.mark.parametrize("steps_between", [1, 20])
def test_the_cap_rises_while_every_step_fills_it(steps_between):
    pace = Pace(each := scheduler())
    pace.adjust(contended=True, full=True)
    assert each.max_num_scheduled_tokens < 2 * SHORTEST
    while each.current_step < 500:
        each.current_step += steps_between
        pace.tokens += steps_between * each.max_num_scheduled_tokens
        pace.adjust(contended=True, full=False)
    assert each.max_num_scheduled_tokens == FULL
