import socket
from contextlib import closing

import psutil
import pytest

from kvcached.engine.bell import Bell, Cord, Invitation
from kvcached.errors import Unsupported


class Workers:
    """`reaches` gives for each the kinds of address that it can reach."""

    def __init__(self, *reaches):
        self._reaches, self.cords, self.addresses = reaches, {}, []

    def invite(self, invitation):
        self.addresses.append(invitation.address)
        for rank, kinds in enumerate(self._reaches):
            if rank not in self.cords and isinstance(invitation.address, kinds):
                self.cords[rank] = Cord(invitation)
        return ["" if rank in self.cords else "no route" for rank in range(len(self._reaches))]


def loopback():
    return "127.0.0.1"


def test_workers_on_one_machine_need_no_network_and_no_ring_blocks():
    workers = Workers(str, str)
    with closing(Bell(workers.invite, host=pytest.fail)) as bell:
        assert not bell.wait(0)
        for _ in range(10_000):
            workers.cords[1].ring()
        assert bell.wait(5)
    workers.cords[0].ring()


def test_a_distant_worker_rings_over_tcp_and_nothing_listens_afterwards():
    workers = Workers(str, tuple)
    with closing(Bell(workers.invite, loopback)) as bell:
        listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        assert workers.addresses[1] not in listening
        for cord in workers.cords.values():
            cord.ring()
            assert bell.wait(5)
            assert not bell.wait(0)
        workers.cords[1].close()
        with pytest.raises(ConnectionError):
            bell.wait(5)
        assert not bell.wait(0)


def test_callers_without_the_token_are_not_taken_for_workers():
    workers, strangers = Workers(tuple), []

    def invite(invitation):
        if isinstance(invitation.address, tuple):
            strangers.append(socket.create_connection(invitation.address))
            strangers.append(Cord(Invitation(invitation.address, bytes(16))))
        return workers.invite(invitation)

    with closing(Bell(invite, loopback)) as bell:
        for stranger in strangers:
            stranger.close()
        assert not bell.wait(0.05)
        workers.cords[0].ring()
        assert bell.wait(5)


def test_a_worker_that_reaches_neither_stops_the_start():
    with pytest.raises(Unsupported, match=r"cannot reach its scheduler at 127.0.0.1, port \d+"):
        Bell(Workers(str, ()).invite, loopback)
