"""How workers call their scheduler: a byte down a connection that each makes at start-up."""

import secrets
import select
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from kvcached.errors import Unsupported

_CONNECT_SECONDS = 30.0
_TOKEN_BYTES = 16


class Invitation(NamedTuple):
    address: str | tuple[str, int]
    """The name of a Unix socket, or a host and a port."""
    token: bytes


class Cord:
    """A worker's end. Raises OSError if the scheduler cannot be reached at that address."""

    def __init__(self, invitation: Invitation) -> None:
        if isinstance(invitation.address, str):
            self._socket = socket.socket(socket.AF_UNIX)
            try:
                self._socket.connect(invitation.address)
            except OSError:
                self._socket.close()
                raise
        else:
            self._socket = socket.create_connection(invitation.address, _CONNECT_SECONDS)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(invitation.token)
        self._socket.setblocking(False)

    def ring(self) -> None:
        """Never waits. A connection that is full has woken the scheduler already."""
        with suppress(OSError):
            self._socket.send(b"\0", socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._socket.close()


class Bell:
    """The scheduler's end. It listens only until every worker has connected, and on the network
    only if one of them cannot reach a Unix socket.

    `invite` has each worker that is not connected yet try, and returns each one's error, if any.
    """

    def __init__(self, invite: Callable[[Invitation], list[str]], host: Callable[[], str]) -> None:
        self._cords: dict[int, socket.socket] = {}
        self._poller = select.poll()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(name := f"\0kvcached-{secrets.token_hex(8)}")
            errors = self._admit(listener, name, invite)
        if errors:
            family, _, _, _, address = socket.getaddrinfo(host(), 0, type=socket.SOCK_STREAM)[0]
            with socket.socket(family) as listener:
                listener.bind(address)
                errors = self._admit(listener, where := listener.getsockname()[:2], invite)
            if errors:
                self.close()
                raise Unsupported(
                    f"A worker cannot reach its scheduler at {where[0]}, port {where[1]}: "
                    f"{errors[0]}. Let the nodes reach each other on any port, as vLLM needs too."
                )

    def wait(self, seconds: float) -> bool:
        """Whether it rang. Raises ConnectionError, once, for each worker that has gone."""
        rung = self._poller.poll(seconds * 1000)
        for fd, _ in rung:
            with suppress(OSError):
                if self._cords[fd].recv(4096):
                    continue
            self._poller.unregister(fd)
            self._cords.pop(fd).close()
            raise ConnectionError
        return bool(rung)

    def close(self) -> None:
        while self._cords:
            self._cords.popitem()[1].close()

    def _admit(
        self,
        listener: socket.socket,
        address: str | tuple[str, int],
        invite: Callable[[Invitation], list[str]],
    ) -> list[str]:
        listener.listen(socket.SOMAXCONN)
        token = secrets.token_bytes(_TOKEN_BYTES)
        answers = invite(Invitation(address, token))
        errors = [answer for answer in answers if answer]
        deadline = time.monotonic() + _CONNECT_SECONDS
        poller, callers = select.poll(), {}
        poller.register(listener, select.POLLIN)
        with ExitStack() as stack:
            while len(self._cords) < len(answers) - len(errors):
                if (left := deadline - time.monotonic()) <= 0:
                    return ["its connection did not arrive"]
                for fd, _ in poller.poll(left * 1000):
                    if fd == listener.fileno():
                        caller = stack.enter_context(listener.accept()[0])
                        callers[caller.fileno()] = caller
                        poller.register(caller, select.POLLIN)
                        continue
                    poller.unregister(fd)
                    with suppress(OSError):
                        if secrets.compare_digest(callers[fd].recv(_TOKEN_BYTES), token):
                            cord = callers[fd].dup()
                            self._cords[cord.fileno()] = cord
                            self._poller.register(cord, select.POLLIN)
        return errors
