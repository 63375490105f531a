import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kvcached.serve.pressure import IDLE_FOR_CACHE, TURN, Candidate, choose_sleeper
from kvcached.sharing.row import Row
from tests.serve.harness import serving
from tests.support.waiting import holds_for, wait_until

NOW = 1000.0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {
        "drowsy": {"model": "m", "sleep_after": 0.1},
        "gated": {"model": "m", "env": {"WAKE_GATE": "gate"}},
    }
    with serving(tmp_path_factory.mktemp("sleep"), models, max_queue=2, max_requests=3) as server:
        yield server


@pytest.fixture
def gate(server):
    """The model `gated` is asleep, and wakes once this file exists and is empty."""
    (path := server.folder / "gate").unlink(missing_ok=True)
    assert server.kvctl("sleep", "gated").exit_code == 0
    yield path
    path.write_text("")
    assert server.kvctl("wake", "gated").exit_code == 0
    assert server.states()["gated"] == "ready"


def test_a_stream_that_outlasts_the_idle_time_completes_before_the_model_sleeps(server, tmp_path):
    wait_until(lambda: server.states()["drowsy"] == "sleeping")
    with server.held_stream("drowsy", tmp_path / "gate") as finish:
        holds_for(lambda: server.states()["drowsy"] == "ready", 0.4)
        finish()
    wait_until(lambda: server.states()["drowsy"] == "sleeping")
    assert "sleep with 1 running" not in server.log("drowsy")


def test_kvctl_sleep_waits_for_the_requests_in_flight(server, tmp_path):
    with ThreadPoolExecutor(1) as pool, server.held_stream("gated", tmp_path / "gate") as finish:
        asked = pool.submit(server.kvctl, "sleep", "gated")
        wait_until(lambda: server.http.get("/health").json()["models"]["gated"] == "draining")
        finish()
        assert asked.result().exit_code == 0
    assert server.log("gated").endswith("sleep with 0 running\n")


def test_a_model_whose_request_never_ends_stays_awake_and_serves_on(tmp_path):
    with (
        serving(tmp_path, {"one": {"model": "m"}}, drain_timeout=0.3) as server,
        server.held_stream("one", tmp_path / "gate") as finish,
    ):
        asked = server.kvctl("sleep", "one")
        assert asked.exit_code == 1 and "busy after `drain_timeout`" in asked.output
        assert server.complete("one").status_code == 200
        finish()


def test_requests_wait_for_a_wake_in_a_bounded_queue(server, gate):
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(server.complete, "gated") for _ in range(2)]
        wait_until(lambda: server.engines()["gated"]["queued"] == 2)
        refused = server.complete("gated")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        gate.touch()
        assert [reply.result().status_code for reply in waiting] == [200, 200]


def test_requests_in_flight_are_bounded(server, tmp_path):
    def held():
        return server.held_stream("drowsy", tmp_path / "gate")

    with held(), held(), held():
        assert server.complete("drowsy").status_code == 429


def test_a_wake_that_fails_tells_the_request_why(server, gate):
    gate.write_text("trainer holds 20 GiB")
    reply = server.complete("gated")
    assert reply.status_code == 503 and "trainer holds 20 GiB" in reply.text
    assert "trainer holds 20 GiB" in server.kvctl("wake", "gated").stderr


def test_a_request_outlives_an_engine_that_dies_while_waking(server, gate):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.complete, "gated")
        wait_until(lambda: server.states()["gated"] == "waking")
        os.kill(server.engines()["gated"]["pid"], signal.SIGKILL)
        assert reply.result().status_code == 200


def test_three_models_take_turns_on_a_gpu_that_fits_two(tmp_path):
    models = {name: {"model": "m", "args": ["--weights", "40"]} for name in "abc"}
    with serving(tmp_path, models, gpus=[1]) as server:
        # A sleeper's memory can be in use again before it has said that it sleeps.
        wait_until(lambda: sorted(server.states().values()) == ["ready", "ready", "sleeping"])
        for order in ("abc", "bac", "cab"):
            for name in order:
                assert server.complete(name).status_code == 200
            wait_until(lambda first=order[0]: server.states()[first] == "sleeping")
        with server.held_stream("a", tmp_path / "gate") as finish:
            server.complete("b")
            server.complete("c")
            wait_until(lambda: server.states() == {"a": "ready", "b": "sleeping", "c": "ready"})
            finish()


def row(name, **fields):
    return Row(id=name, name=name, ceiling=100, beat=NOW, since=NOW, **fields)


def idle(name, seconds=60):
    return Candidate(name, busy=False, unused_for=seconds, awake_for=600)


def test_nobody_sleeps_if_that_would_not_make_enough_room():
    rows = [row("a", fixed=20), row("trainer", fixed=60), row("new", fixed_wanted=50)]
    assert choose_sleeper(rows, [idle("a")], NOW) is None


def test_nobody_else_sleeps_while_the_one_that_is_leaving_makes_enough_room():
    rows = [row("a", fixed=40), row("b", fixed=40), row("new", fixed_wanted=40)]
    assert choose_sleeper(rows, [idle("a", 9), idle("b", 90)], NOW) == "b"
    assert choose_sleeper(rows, [idle("a"), replace(idle("b"), leaving=True)], NOW) is None


def test_a_model_that_is_always_busy_gives_up_its_turn_after_a_while():
    busy = replace(idle("a"), busy=True)
    waiting = row("new", fixed_wanted=60)
    overdue = replace(waiting, since=NOW - TURN - 1)
    assert choose_sleeper([row("a", fixed=60), waiting], [busy], NOW) is None
    assert choose_sleeper([row("a", fixed=60), overdue], [busy], NOW) == "a"
    assert choose_sleeper([row("a", fixed=60), overdue], [replace(busy, awake_for=1)], NOW) is None


def test_an_idle_model_sleeps_for_a_neighbours_requests_unless_the_budget_is_what_binds():
    rows = [row("a", fixed=40), row("b", fixed=40, held=20, demand=50, wanted=50)]
    assert choose_sleeper(rows, [idle("a")], NOW) == "a"
    assert choose_sleeper(rows, [idle("a", IDLE_FOR_CACHE / 2)], NOW) is None
    assert choose_sleeper([replace(r, budget=20) for r in rows], [idle("a")], NOW) is None
