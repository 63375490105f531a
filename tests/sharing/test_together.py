"""Engines whose ranks claim on several devices at once."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvcached
from kvcached.memory.device import host_device
from kvcached.settings import Settings
from kvcached.sharing.member import Member
from kvcached.sharing.policy import device_room, plan
from kvcached.sharing.row import Row
from kvcached.sharing.together import Vote, asks
from kvcached.sizes import GiB
from tests.support.waiting import holds_for, wait_until

NOW, CEILING, DEVICES = 1000.0, 100, 3

seeded = st.integers().map(random.Random)
engines = st.lists(
    st.tuples(
        st.sampled_from([1.0, 2.0, 3.0]),
        st.dictionaries(st.integers(0, DEVICES - 1), st.integers(1, CEILING), min_size=1),
    ),
    min_size=2,
    max_size=5,
)
"""For each: when it began to wait, and the bytes that it needs of some devices."""


def rows_of(drawn, rng, fields):
    # Row ids follow the order of joining, which differs from one device to the next.
    return {
        (engine, device): Row(
            f"{rng.random()}",
            engine=str(engine),
            beat=NOW,
            ceiling=CEILING,
            since=since,
            **fields(size),
        )
        for engine, (since, sizes) in enumerate(drawn)
        for device, size in sizes.items()
    }


def on(device, rows):
    return [row for (_, each), row in rows.items() if each == device]


@settings(max_examples=200)
@given(engines, st.lists(st.integers(0, 60), min_size=DEVICES, max_size=DEVICES), seeded)
def test_every_engine_that_could_start_alone_starts_in_its_turn(drawn, outsiders, rng):
    """From any tangle of provisional claims, in any order. One that has started soon leaves."""
    rows = rows_of(drawn, rng, lambda size: {"firm": 0, "fixed_wanted": size})

    def room(device):
        return device_room(on(device, rows), outsiders[device])

    def admitted(row, device):
        others = [each for each in on(device, rows) if each.id != row.id]
        return row.id in plan([row, *others], outsiders[device], NOW).admitted

    def look(key):
        row = rows[key]
        if admitted(row, key[1]) and row.fixed_wanted - row.fixed <= room(key[1]):
            rows[key] = replace(row, fixed=row.fixed_wanted)
        elif not row.fixed_wanted:
            rows[key] = replace(row, fixed=0)

    for key in rng.sample(list(rows), len(rows)):
        if rows[key].fixed_wanted <= room(key[1]):
            rows[key] = replace(rows[key], fixed=rows[key].fixed_wanted)
    able = {
        engine
        for engine, (_, sizes) in enumerate(drawn)
        if all(size <= CEILING - outsiders[device] for device, size in sizes.items())
    }
    votes = [{} for _ in drawn]
    for _ in range(4 * len(drawn)):
        for engine, device in rng.sample(list(rows), len(rows)):
            look((engine, device))
            assert room(device) >= 0
            sizes, row, cast = drawn[engine][1], rows[engine, device], votes[engine]
            wish = replace(row, fixed_wanted=sizes[device])
            cast[device] = Vote(row.fixed == sizes[device], admitted(wish, device))
            if len(cast) < len(sizes):
                continue
            for each, vote in cast.items():
                if all(other.holds for other in cast.values()):
                    able.discard(engine)
                    del rows[engine, each]
                else:
                    wanted = sizes[each] if asks(vote, list(cast.values())) else 0
                    rows[engine, each] = replace(rows[engine, each], fixed_wanted=wanted)
            cast.clear()
    assert not able
    assert not any(row.fixed for row in rows.values())


@settings(max_examples=300)
@given(engines, seeded)
def test_some_engine_always_gets_its_largest_request_on_all_its_devices(drawn, rng):
    def fields(size):
        demand = rng.randint(size, CEILING)
        return {"need": size, "demand": demand, "wanted": demand, "weight": rng.choice([1, 9])}

    rows = rows_of(drawn, rng, fields)
    while rows:
        targets = {}
        for device in {device for _, device in rows}:
            targets |= plan(on(device, rows), 0, NOW).targets
        short = {engine for (engine, _), row in rows.items() if targets[row.id] < row.need}
        assert short != {engine for engine, _ in rows}
        rows = {key: row for key, row in rows.items() if key[0] in short}


class Engine:
    """Two ranks, as threads. Each device is in a ledger of its own, as on two hosts."""

    def __init__(self, name, folder, timeout):
        self._values, self._barrier = [None, None], threading.Barrier(2, timeout=30)
        self._threads = ThreadPoolExecutor(2)
        self.members = [self._join(rank, name, folder, timeout) for rank in (0, 1)]

    def _join(self, rank, name, folder, timeout):
        def gather(value):
            self._values[rank] = value
            self._barrier.wait()
            values = list(self._values)
            self._barrier.wait()
            return values

        device = replace(host_device(), total_bytes=10 * GiB)
        chosen = Settings(folder=folder / str(rank), utilization=1, wait_timeout=timeout)
        member = Member(device, chosen, name, name)
        member.gather = gather
        member.start()
        member.update(state="sleeping")
        return member

    def claim(self, *gibibytes):
        pairs = zip(self.members, gibibytes, strict=True)
        return [self._threads.submit(member.claim_fixed, size * GiB) for member, size in pairs]

    @property
    def fixed(self):
        return [member.row.fixed // GiB for member in self.members]


def finish(claims):
    for claim in claims:
        claim.result(30)


@pytest.fixture
def engine(tmp_path):
    made = []

    def engine(name, timeout=30):
        made.append(Engine(name, tmp_path, timeout))
        return made[-1]

    yield engine
    for each in made:
        for member in each.members:
            member.close()


def test_two_engines_that_wake_at_once_take_turns(engine):
    a, b = engine("a"), engine("b")
    for _ in range(5):
        claims = {a: a.claim(6, 6), b: b.claim(6, 6)}
        while claims:
            (awake,) = wait_until(lambda c=claims: [e for e in c if all(f.done() for f in c[e])])
            finish(claims.pop(awake))
            assert awake.fixed == [6, 6]
            finish(awake.claim(0, 0))


def test_a_rank_takes_nothing_while_its_peer_has_no_room(engine):
    hog, waiter, small = engine("hog"), engine("waiter"), engine("small")
    finish(hog.claim(0, 8))
    claims = waiter.claim(8, 8)
    wait_until(lambda: waiter.members[1].row.fixed_wanted)
    holds_for(lambda: waiter.members[0].row.fixed_wanted == 0, 0.5)
    finish(small.claim(8, 1))
    finish([*small.claim(0, 0), *hog.claim(0, 0), *claims])
    assert waiter.fixed == [8, 8]


def test_if_one_rank_cannot_have_its_bytes_all_fail_and_keep_what_they_had(engine):
    hog, late = engine("hog"), engine("late", timeout=0.3)
    finish([*hog.claim(0, 8), *late.claim(1, 1)])
    for claim in late.claim(5, 5):
        with pytest.raises(kvcached.OutOfMemory, match=r"for its weights.* hog \(pid \d+\) holds"):
            claim.result(30)
    assert late.fixed == [1, 1]
    finish(late.claim(5, 2))


def test_ranks_that_join_at_once_agree_on_a_name_of_their_own(join):
    with ThreadPoolExecutor(12) as threads:
        members = list(threads.map(lambda n: join(engine=f"engine {n % 4}"), range(12)))
    names = {(member.row.engine, member.row.name) for member in members}
    assert len(names) == len({name for _, name in names}) == 4
