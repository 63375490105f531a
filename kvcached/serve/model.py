"""A model's replicas, and the one path by which every request reaches them."""

import asyncio
import errno
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar

import aiohttp

from kvcached.errors import KvcachedError
from kvcached.serve.config import ModelSpec
from kvcached.serve.process import until
from kvcached.serve.refusal import Refusal
from kvcached.serve.replica import Replica, Site
from kvcached.sharing import control

T = TypeVar("T")
_BEST_FIRST = "ready", "waking", "draining", "sleeping", "starting", "failed", "stopping"


class Model:
    def __init__(self, name: str, spec: ModelSpec, site: Site) -> None:
        self.name, self.spec, self._site = name, spec, site
        self.created = int(time.time())
        self.replicas: list[Replica] = []
        self.queue: list[asyncio.Future[Replica]] = []
        self._turn = 0
        self._fill()

    @property
    def state(self) -> str:
        return min((r.state for r in self.replicas), key=_BEST_FIRST.index, default="stopping")

    @property
    def is_up(self) -> bool:
        return any(replica.is_up for replica in self.replicas)

    @property
    def cards(self) -> list[dict[str, Any]]:
        plain = {"id": self.name, "object": "model", "created": self.created, "owned_by": "vllm"}
        return next((replica.cards for replica in self.replicas if replica.cards), [plain])

    def call(
        self,
        method: str,
        path: str,
        body: bytes,
        headers: Mapping[str, str],
        prefer: Replica | None = None,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Send a request, waking the model first. Leaving the block early cancels the request."""
        return self._through_a_replica(
            lambda session: session.request(
                method, path, data=body, headers=headers, allow_redirects=False
            ),
            prefer,
        )

    def connect(self, path: str) -> AbstractAsyncContextManager[aiohttp.ClientWebSocketResponse]:
        """The same for a WebSocket, which counts as one request for as long as it is open."""
        return self._through_a_replica(lambda session: session.ws_connect(path, max_msg_size=0))

    async def configure(self, spec: ModelSpec) -> None:
        """Follow a new `spec`, restarting only the engines that cannot."""
        old, self.spec = self.spec, spec
        keep = spec.replicas if spec.starts_like(old) else 0
        leaving, self.replicas = self.replicas[keep:], self.replicas[:keep]
        changes = _tenant_changes(old, spec)
        for index, replica in enumerate(self.replicas):
            replica.spec = spec
            if changes and not replica.is_up:
                leaving.append(replica)
                self.replicas[index] = self._new_replica(index)
        self._fill()
        for replica in leaving:
            replica.retire()
        for replica in self.replicas:
            if changes and replica.is_up:
                await asyncio.to_thread(_steer, replica.name, changes)

    async def started(self) -> None:
        """Wait for every replica's start-up, and raise the cause if one fails."""

        def errors() -> list[str]:
            if not self.replicas:
                return [f"{self.name} is being stopped."]
            return [replica.error for replica in self.replicas if replica.state == "failed"]

        await until(lambda: errors() or all(replica.is_up for replica in self.replicas))
        if failures := errors():
            raise KvcachedError(failures[0])

    async def sleep(self) -> None:
        async def one(replica: Replica) -> None:
            await until(lambda: replica.state != "waking")
            sleeps = replica.sleeps
            replica.sleep()
            await until(lambda: replica.state != "draining")
            if replica.sleeps == sleeps and replica.state != "sleeping":
                state = "busy after `drain_timeout`" if replica.state == "ready" else replica.state
                raise KvcachedError(f"{replica.name} cannot sleep, as it is {state}.")

        await asyncio.gather(*map(one, self.replicas))

    async def wake(self) -> None:
        async def one(replica: Replica) -> None:
            failed, since = replica.failed_wakes, replica.ready_since
            replica.wake()

            def is_awake() -> bool:
                return replica.state == "ready" or replica.ready_since > since

            await until(lambda: is_awake() or not replica.is_up or replica.failed_wakes > failed)
            if not is_awake():
                raise KvcachedError(replica.error or f"{replica.name} is {replica.state}.")

        await asyncio.gather(*map(one, self.replicas))

    def retire(self) -> list[asyncio.Task[None]]:
        leaving, self.replicas = self.replicas, []
        self._dispatch(f"{self.name} is being stopped.")
        return [replica.retire() for replica in leaving]

    @asynccontextmanager
    async def _through_a_replica(
        self,
        begin: Callable[[aiohttp.ClientSession], AbstractAsyncContextManager[T]],
        prefer: Replica | None = None,
    ) -> AsyncIterator[T]:
        while True:
            replica = await self._acquire(prefer)
            try:
                async with begin(replica.session) as exchange:
                    yield exchange
                return
            except aiohttp.ClientConnectorError as error:
                if error.errno not in (errno.ECONNREFUSED, errno.ENOENT):
                    raise Refusal(503, f"{self.name} is overloaded: {error.strerror}.") from None
                # Nothing was sent, so another replica, or this one restarted, can take it.
                replica.report_unreachable()
            except aiohttp.WSServerHandshakeError:
                raise Refusal(400, f"{self.name} is not a model for realtime audio.") from None
            except aiohttp.ClientError:
                raise Refusal(502, f"The engine of {self.name} ended mid-request.") from None
            finally:
                replica.in_flight -= 1
                replica.last_used = time.monotonic()

    def _fill(self) -> None:
        self.replicas += map(self._new_replica, range(len(self.replicas), self.spec.replicas))

    def _new_replica(self, index: int) -> Replica:
        return Replica(self.name, index, self.spec, self._site, self._dispatch)

    async def _acquire(self, prefer: Replica | None) -> Replica:
        config = self._site.config
        if sum(replica.in_flight for replica in self.replicas) >= config.max_requests:
            raise Refusal(429, f"{self.name} has {config.max_requests} requests in flight.")
        if replica := self._take(prefer):
            return replica
        if self.state in ("failed", "stopping"):
            cause = next((each.error for each in self.replicas if each.error), "")
            raise Refusal(503, cause or f"{self.name} is being stopped.")
        if len(self.queue) >= config.max_queue:
            raise Refusal(429, f"{self.name} is {self.state}, and {len(self.queue)} requests wait.")
        waiter = asyncio.get_running_loop().create_future()
        self.queue.append(waiter)
        self._dispatch()
        try:
            async with asyncio.timeout(config.queue_timeout):
                return await waiter
        except (TimeoutError, asyncio.CancelledError) as error:
            if waiter in self.queue:
                self.queue.remove(waiter)
            elif not waiter.cancelled() and not waiter.exception():
                waiter.result().in_flight -= 1
            if isinstance(error, TimeoutError):
                message = f"{self.name} is still {self.state} after {config.queue_timeout:g} s."
                raise Refusal(503, message) from None
            raise

    def _take(self, prefer: Replica | None = None) -> Replica | None:
        """Count a request in on the least busy replica that is ready. Equals take turns."""
        if not (ready := [replica for replica in self.replicas if replica.state == "ready"]):
            return None
        self._turn = turn = (self._turn + 1) % len(ready)
        chosen = min(ready[turn:] + ready[:turn], key=lambda r: (r is not prefer, r.in_flight))
        if chosen.in_flight and len(ready) < len(self.replicas):
            self._wake_one()
        chosen.in_flight += 1
        return chosen

    def _wake_one(self) -> None:
        if not any(replica.state == "waking" for replica in self.replicas):
            asleep = [r for r in self.replicas if r.state in ("draining", "sleeping")]
            if asleep:
                min(asleep, key=lambda replica: replica.failed_wakes).wake()

    def _dispatch(self, error: str = "") -> None:
        """Serve the queue in order of arrival. Called whenever a replica changes its state."""
        hopeless = error and all(replica.error for replica in self.replicas)
        while self.queue:
            waiter = self.queue[0]
            if waiter.done():
                pass
            elif replica := self._take():
                waiter.set_result(replica)
            elif hopeless:
                waiter.set_exception(Refusal(503, error))
            else:
                self._wake_one()
                return
            self.queue.pop(0)


def _tenant_changes(old: ModelSpec, new: ModelSpec) -> dict[str, str]:
    inherited = {**os.environ, **new.env}
    return {
        key: getattr(new, key) or inherited.get(f"KVCACHED_{key.upper()}") or default
        for key, default in {"floor": "0", "limit": "none", "weight": "1"}.items()
        if getattr(old, key) != getattr(new, key)
    }


def _steer(tenant: str, changes: dict[str, str]) -> None:
    if not any(each.ipc == tenant for each in control.tenants()):
        return  # A model with no KV cache is no tenant.
    if "floor" in changes and "limit" in changes:
        # The new limit may be below the old floor, or the new floor above the old limit.
        control.set_floor(tenant, 0)
    if "limit" in changes:
        control.set_limit(tenant, changes["limit"])
    if "floor" in changes:
        control.set_floor(tenant, changes["floor"])
    if "weight" in changes:
        control.set_weight(tenant, changes["weight"])
