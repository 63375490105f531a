"""What a request needs of caches that do not simply grow with it. Simulated engines."""

from functools import partial

import pytest

import kvcached
from kvcached.sizes import MiB
from tests.support.ledger import squeezed, tenant
from tests.support.simulated import Shape
from tests.support.simulated.load import prompts, serve

pytestmark = pytest.mark.engine


def make_windows_recurrent(cached):
    import torch
    from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SlidingWindowManager
    from vllm.v1.kv_cache_interface import MambaSpec

    def recurrent(spec, sliding_window):
        state = MambaSpec(
            spec.block_size if cached else 4096,
            shapes=((spec.page_size_bytes,),),
            dtypes=(torch.uint8,),
        )
        return MambaManager.layer_config(state, enable_prefix_caching=cached)

    SlidingWindowManager.layer_config = recurrent


def underrate_requests():
    from kvcached.engine.demand import Demand

    Demand._token_blocks = lambda demand, tokens: 1


@pytest.mark.parametrize("cached", [True, False])
def test_recurrent_state_costs_the_same_at_any_length(start, cached):
    """Counted by the token, the three recurrent layers would not fit the limit."""
    engine = start(
        "a",
        shape=Shape((None, 1, 1, 1)),
        checked=False,
        prepare=partial(make_windows_recurrent, cached),
        options={"enable_prefix_caching": cached},
    )
    with squeezed("a", ["3M", "2M"], pause=0.01):
        results = engine.generate(prompts(12, range(2000, 3500)), 40)
    assert [(result.error, len(result.tokens)) for result in results] == [(None, 40)] * 12
    assert kvcached.trim("a")[0].used_bytes < MiB / 8


def test_a_request_that_needs_more_than_estimated_runs_or_is_told_why_not(start):
    engine = start("a", limit="2M", prepare=underrate_requests)
    serve(engine, prompts(2, 1500))
    (result,) = engine.generate(prompts(1, 3000), 4)
    assert "allow a at most 2.0 MiB" in result.error
    serve(engine, prompts(2, 1500, seed=1))
    assert tenant("a").used_bytes <= 2 * MiB
