from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcached.sharing.policy import may_keep, plan
from kvcached.sharing.row import Row

NOW = 1000.0


def row(name, **fields):
    fields.setdefault("demand", fields.get("need", 0))
    cached = sum(size for _, size in fields.get("cache", ()))
    fields.setdefault("wanted", fields["demand"] + cached)
    return Row(name, beat=fields.pop("beat", NOW), ceiling=100, **fields)


def targets(*rows, outsiders=0):
    return [plan(rows, outsiders, NOW).targets[each.id] for each in rows]


def test_live_demand_is_shared_by_weight_and_what_one_leaves_goes_to_the_rest():
    a, b = row("a", demand=100, weight=3), row("b", demand=100)
    assert targets(a, b) == [75, 25]
    assert targets(a, b, row("c", demand=20, weight=9)) == [60, 20, 20]


@pytest.mark.parametrize(("usual", "ready"), [(15, 15), (40, 25), (60, 5)])
def test_a_tenant_within_its_share_has_up_to_half_of_it_ready(usual, ready):
    heavy, light = row("a", demand=200, usual=200), row("b", demand=5, usual=usual, wanted=usual)
    assert targets(heavy, light) == [100 - ready, ready]
    assert may_keep(heavy, [light], plan([heavy, light], 0, NOW)) == 95


@pytest.mark.parametrize("wish", [{"floor": 20, "need": 20}, {"fixed_wanted": 20}])
def test_what_is_kept_ready_for_one_tenant_does_not_delay_a_newcomer(wish):
    heavy = row("a", held=80, demand=200)
    light, newcomer = row("b", held=20, demand=1, usual=20, wanted=20), row("c", **wish)
    made = plan([heavy, light, newcomer], 0, NOW)
    assert may_keep(heavy, [light, newcomer], made) + made.targets["b"] == 80


def test_what_is_kept_ready_gives_way_to_a_request_that_needs_it():
    assert targets(row("a", need=95), row("b", usual=20, wanted=20)) == [95, 5]


def test_budget_fixed_bytes_and_outsiders_all_come_off_the_top():
    a = row("a", demand=100, fixed=30)
    assert targets(a, outsiders=20) == [50]
    assert targets(a, row("b", budget=40)) == [40, 0]


def test_a_floor_is_lent_as_cache_and_not_to_running_requests():
    idle = row("b", floor=40)
    assert targets(row("a", demand=100), idle) == [60, 0]
    assert targets(row("a", demand=50, cache=((NOW, 50),)), idle) == [100, 0]


def test_cache_within_a_floor_outranks_a_neighbours_requests():
    assert targets(row("a", demand=100), row("b", floor=40, held=90, cache=((0, 90),))) == [60, 40]


def test_a_request_larger_than_its_share_runs_by_longest_wait():
    a, b = row("a", need=80, since=2), row("b", need=70, since=1)
    assert targets(a, b) == [30, 70]
    assert targets(a, replace(b, since=3)) == [80, 20]


def test_the_coldest_cache_pays_first_whoever_holds_it():
    a = row("a", held=50, cache=((990, 25), (700, 25)))
    b = row("b", held=50, cache=((900, 25), (800, 25)))
    assert targets(a, b, row("c", demand=35)) == [25, 40, 35]


@pytest.mark.parametrize(("theirs", "expected"), [(88, [50, 50]), (80, [60, 40])])
def test_only_much_colder_cache_pays_for_a_neighbours_growth(theirs, expected):
    growing = row("a", held=50, cache=((NOW - 10, 50),), wanted=60)
    assert targets(growing, row("b", held=50, cache=((NOW - 100 + theirs, 50),))) == expected


def test_blank_memory_stays_until_it_is_wanted():
    assert targets(row("a", held=80), row("b")) == [80, 0]
    assert targets(row("a", held=80), row("b", wanted=50)) == [50, 50]


def test_a_stopped_tenant_is_not_counted_on():
    stopped = row("a", held=50, cache=((0, 50),), beat=NOW - 60)
    warm = row("b", held=50, cache=((NOW, 50),))
    assert targets(stopped, warm, row("c", demand=30)) == [50, 20, 30]


def test_a_start_waits_rather_than_leave_a_running_request_without_room():
    busy = row("a", held=90, need=50, demand=90)
    small, large = (plan([busy, row("b", fixed_wanted=size)], 0, NOW) for size in (40, 60))
    assert (small.admitted, small.targets["a"]) == ({"b"}, 60)
    assert (large.admitted, large.targets["a"]) == (set(), 90)


@st.composite
def rows(draw):
    def one(index):
        sizes = st.integers(0, 1 << 37)
        need, demand, wanted = sorted(draw(st.tuples(sizes, sizes, sizes)))
        stamps = sorted(draw(st.lists(st.floats(0, NOW), max_size=3)), reverse=True)
        return Row(
            str(index),
            beat=NOW,
            ceiling=80 << 30,
            budget=draw(st.none() | sizes),
            floor=draw(st.integers(0, 1 << 34)),
            limit=draw(st.none() | sizes),
            weight=draw(st.floats(1e-6, 1e6)),
            fixed=draw(st.integers(0, 1 << 33)),
            held=draw(sizes),
            base=min(need, draw(st.integers(0, 1 << 27))),
            need=need,
            demand=demand,
            usual=draw(sizes),
            wanted=wanted,
            since=draw(st.floats(0, NOW)),
            cache=tuple((stamp, draw(sizes)) for stamp in stamps),
        )

    return [one(index) for index in range(draw(st.integers(1, 6)))]


@given(rows(), st.integers(0, 1 << 35))
def test_targets_fit_and_keep_floors_and_limits_and_do_not_depend_on_order(rows, outsiders):
    made = plan(rows, outsiders, NOW)
    assert made == plan(rows[::-1], outsiders, NOW)
    assert sum(made.targets.values()) <= max(made.pool, sum(each.base for each in rows))
    floors_fit = sum(each.guaranteed for each in rows) <= made.pool
    for each in rows:
        target, limit = made.targets[each.id], 1 << 60 if each.limit is None else each.limit
        assert each.base <= target <= max(limit, each.base)
        if floors_fit:
            assert target >= min(each.floor, each.wanted, limit)
