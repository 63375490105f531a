import json
from contextlib import contextmanager

import pytest
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.serve.conftest import KEY
from tests.support.waiting import wait_until


@contextmanager
def session(server, query="", key=KEY):
    url, headers = f"ws://{server.address}/v1/realtime{query}", {"Authorization": f"Bearer {key}"}
    with connect(url, additional_headers=headers, proxy=None, max_size=None) as socket:
        assert json.loads(socket.recv(30))["type"] == "session.created"
        yield socket


def ask(socket, **event):
    socket.send(json.dumps(event))
    return json.loads(socket.recv(30))


def close_code(socket):
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv(30)
    return closed.value.rcvd.code


@pytest.mark.parametrize(("query", "first"), [("", {"model": "pair"}), ("?model=pair", {})])
def test_a_session_goes_to_the_model_in_its_address_or_first_event(shared, query, first):
    def in_flight():
        return sum(engine["in_flight"] for engine in shared.engines().values())

    with session(shared, query) as socket:
        assert ask(socket, **first) == {"name": "pair", "heard": first}
        assert len(ask(socket, audio="A" * (2 << 20))["heard"]["audio"]) == 2 << 20
        assert in_flight() == 1
    wait_until(lambda: not in_flight())


@pytest.mark.parametrize(
    ("first", "complaint"),
    [
        ({"model": "nope"}, "The models are: one"),
        ({"model": 1}, "not valid"),
        ({}, "Say which `model`"),
        ({"model": "org/batched"}, "not a model for realtime audio"),
    ],
)
def test_a_session_that_no_engine_can_take_is_told_why(shared, first, complaint):
    with session(shared) as socket:
        assert complaint in ask(socket, **first)["error"]
        assert close_code(socket) == 1008


def test_the_client_learns_how_the_engine_left(shared):
    with session(shared, "?model=one") as socket:
        assert "ended mid-session" in ask(socket, crash=True)["error"]
        assert close_code(socket) == 1011
    with session(shared, "?model=one") as socket:
        socket.send('{"leave": true}')
        assert close_code(socket) == 1001


def test_a_session_needs_a_key_and_a_websocket(shared):
    with pytest.raises(InvalidStatus, match="401"), session(shared, key="no"):
        pass
    assert shared.http.get("/v1/realtime").status_code == 400
