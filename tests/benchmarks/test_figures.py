"""The arithmetic between a run and its verdict."""

import pytest

from benchmarks import azure, turns
from benchmarks.rig.contest import peak_tokens
from benchmarks.rig.models import LLAMA_8B, QWEN_06B
from benchmarks.rig.report import Figure, tables
from benchmarks.rig.traffic import Arrival, IdealCache


def test_the_best_baseline_by_median_is_compared_repeat_by_repeat():
    samples = {"ours": [10, 20, 10], "lucky once": [1, 90, 90], "steady": [30, 30, 30]}
    figure = Figure("ms", "here", samples)
    figure.compare("gain", ["lucky once", "steady", "not run"], "ours", at_least=2)
    figure.compare("to bound", "ours", "not run", at_most=1)
    (table,) = tables([figure])
    assert table.splitlines()[::2] == [
        "| ms | ours | lucky once | steady | gain, target ≥ 2 |",
        "| here | 10 (10 to 20) | 90 (1 to 90) | 30 | 3 (1.50 to 3), met |",
    ]


def test_a_target_is_missed_if_neither_side_serves_anything():
    figure = Figure("rate", "here", {"ours": [0.0], "static": [0.0]})
    assert figure.compare("gain", "ours", "static", at_least=2).checks[0].met is False


@pytest.mark.parametrize(
    ("tails", "rate"),
    [([3000, 4000, 5000], 0), ([100, 1000, 4000], 3), ([100, 200, 300], 4)],
)
def test_the_highest_rate_is_where_the_tail_crosses_the_deadline(tails, rate):
    assert azure.highest_rate([1, 2, 4], tails) == pytest.approx(rate)


def test_prompts_share_tokens_as_far_as_they_share_parts_and_the_ideal_cache_hits_those():
    first, second = Arrival(0, 1100, 1, (7, 8, 9)), Arrival(1, 1500, 1, (7, 8, 10))
    assert len(first.tokens()) == 1100
    assert first.tokens()[:1024] == second.tokens()[:1024]
    assert first.tokens()[1024:1040] != second.tokens()[1024:1040]
    for capacity, hits in ((1000, 1024), (10, 160)):
        cache = IdealCache()
        assert [cache.serve(each, capacity) for each in (first, second)] == [0, hits]


def test_pacing_puts_off_only_a_conversations_own_next_request():
    arrivals = [Arrival(0, 1024, 200, (0, 1)), Arrival(1, 1536, 1, (0, 1, 2))]
    arrivals.append(Arrival(2, 1024, 1, (0, 3)))
    assert [(a.at, a.parts[1]) for a in turns.paced(arrivals)] == [(0, 1), (2, 3), (4, 1)]


def test_demand_counts_only_requests_that_overlap():
    assert peak_tokens([(0, 2, 100, 0), (1, 3, 50, 0), (4, 5, 120, 0)]) == 150


@pytest.mark.parametrize(("model", "parameters"), [(LLAMA_8B, 8.03e9), (QWEN_06B, 0.596e9)])
def test_models_have_the_size_of_their_namesakes(model, parameters):
    assert model.shape.weight_bytes / 2 == pytest.approx(parameters, rel=0.001)
