"""One engine of a model: started, watched, put to sleep, woken and restarted."""

import asyncio
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import aiohttp

from kvcached.errors import KvcachedError
from kvcached.serve import arguments, rendezvous
from kvcached.serve.config import Config, ModelSpec
from kvcached.serve.log import Log, printable
from kvcached.serve.placement import Placer
from kvcached.serve.process import KEEP_ALIVE, Process, command, environment, until

logger = logging.getLogger(__name__)

State = Literal["starting", "ready", "draining", "sleeping", "waking", "failed", "stopping"]

FIRST_BACK_OFF, LAST_BACK_OFF = 1.0, 300.0
STABLE_AFTER = 60.0
"""Seconds of service after which a crash counts as a first one."""
CHECK_EVERY = 5.0
SILENT_FOR = 120.0
"""Seconds of failed health checks after which an engine is restarted."""
_TICK = 0.1
_CHECK_TIMEOUT = aiohttp.ClientTimeout(total=5)


@dataclass
class Site:
    """What all engines of one server share."""

    config: Config
    placer: Placer
    sockets: Path
    logs: Path
    names: defaultdict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    """Held while an engine lives, so that its successor finds its name in the ledger free."""
    tasks: set[asyncio.Task[None]] = field(default_factory=set)
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)


class Fault(KvcachedError):
    """The engine has to be started again. The message continues a sentence about it."""


class Replica:
    """Others only state wishes. The one task in `_run` acts on them, so changes never overlap."""

    def __init__(
        self, model: str, index: int, spec: ModelSpec, site: Site, notify: Callable[[str], None]
    ) -> None:
        self.name = f"{model}@{index + 1}" if index else model
        self.spec = spec
        self.state: State = "starting"
        self.in_flight = self.restarts = self.sleeps = self.failed_wakes = 0
        self.last_used = self.ready_since = time.monotonic()
        self.error = ""
        self.cards: list[dict[str, Any]] = []
        """The engine's own /v1/models, which has its LoRA adapters too."""
        self.pid: int | None = None
        self.log = Log(site.logs / f"{quote(self.name, safe='@')}.log")
        self._model, self._site, self._notify = model, site, notify
        self._socket = site.sockets / f"{next(site.numbers)}.sock"
        self._nudge = asyncio.Event()
        self._wake_wanted = False
        self._drain_until = 0.0
        self.session = aiohttp.ClientSession(
            "http://localhost",
            connector=aiohttp.UnixConnector(
                str(self._socket), keepalive_timeout=KEEP_ALIVE, limit=0
            ),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding", "Content-Type", "User-Agent"),
        )
        self._work = asyncio.create_task(self._run())
        self._retirement: asyncio.Task[None] | None = None

    @property
    def is_up(self) -> bool:
        return self.state in ("ready", "draining", "sleeping", "waking")

    @property
    def can_sleep(self) -> bool:
        return arguments.allows_sleep(self.spec.args)

    def sleep(self) -> None:
        """Take no more requests, and sleep if those in flight finish in time."""
        if self.state == "ready":
            self._wake_wanted = False
            self._drain_until = time.monotonic() + self._site.config.drain_timeout
            self._enter("draining")
            self._nudge.set()

    def wake(self) -> None:
        if self.state in ("draining", "sleeping"):
            self._wake_wanted = True
            self._nudge.set()

    def report_unreachable(self) -> None:
        if self.state == "ready":
            self._enter("starting")
            self._nudge.set()

    def retire(self) -> asyncio.Task[None]:
        """Let the requests in flight finish, and then stop for good."""
        if self._retirement is None:
            self._enter("stopping")
            self._retirement = asyncio.create_task(self._retire())
            self._site.tasks.add(self._retirement)
            self._retirement.add_done_callback(self._site.tasks.discard)
        return self._retirement

    async def _retire(self) -> None:
        if not await until(lambda: not self.in_flight, self._site.config.drain_timeout):
            logger.warning("%s: cutting off %d requests", self.name, self.in_flight)
        self._work.cancel()
        await asyncio.wait([self._work])
        await self.session.close()
        logger.info("%s: stopped", self.name)

    def _enter(self, state: State, error: str = "") -> None:
        if self.state == "stopping":
            return
        self.state, self.error = state, error
        if state == "ready":
            self.last_used = self.ready_since = time.monotonic()
        self._notify(error)

    async def _run(self) -> None:
        delay = FIRST_BACK_OFF
        async with self._site.names[self.name]:
            while self.state != "stopping":
                served, cause = await self._live_once()
                if served is not None and served > STABLE_AFTER:
                    delay = FIRST_BACK_OFF
                if self._retirement is None:
                    logger.error("%s Trying again in %g s.", cause, delay)
                await asyncio.sleep(delay)
                delay = min(2 * delay, LAST_BACK_OFF)
                self.restarts += 1

    async def _live_once(self) -> tuple[float | None, str]:
        """Returns the seconds that the engine served for, if it did, and why it ended."""
        process, ready_at = None, None
        self._enter("starting")
        try:
            with self._site.placer.placing(self.spec) as gpus:
                process = self._spawn(gpus)
                await self._await_readiness(process)
            ready_at = time.monotonic()
            await self._serve(process)
        except (Fault, OSError) as fault:
            what = "the engine" if ready_at else "failed to start: the engine"
            why = fault if isinstance(fault, Fault) else f"could not be run: {fault}"
            cause = f"{self.name}: {what} {str(why).rstrip('.')}. See {self.log.path}."
            # Requests wait for an engine that has served before, but not for one that cannot start.
            self._enter("starting") if ready_at else self._enter("failed", cause)
        finally:
            self.pid, grace = None, self._site.config.stop_timeout
            if process and not await process.stop(grace):
                logger.warning("%s: ignored TERM for %g s, so it was killed", self.name, grace)
            self._socket.unlink(missing_ok=True)
        return ready_at and time.monotonic() - ready_at, cause

    def _spawn(self, gpus: list[str]) -> Process:
        on_gpu = bool(self._site.placer.gpus)
        self.log.begin()
        rendezvous.make_folder(self._site.sockets)
        process = Process(
            command(self._model, self.spec, self._socket, on_gpu=on_gpu),
            environment(self.name, self.spec, self._site.config.budget, gpus, on_gpu=on_gpu),
            self.spec.folder,
            self.log.path,
        )
        self.pid = process.pid
        where = "".join(f", GPU {self._site.placer.gpus.index(gpu)}" for gpu in gpus)
        logger.info("%s: starting (pid %d%s, log %s)", self.name, self.pid, where, self.log.path)
        return process

    async def _await_readiness(self, process: Process) -> None:
        began = time.monotonic()
        shown, looked_at, shown_at = "", began, began
        while not await self._read_cards():
            self._check_alive(process)
            now = time.monotonic()
            if now - began > (limit := self._site.config.start_timeout):
                raise Fault(f"was still {self.log.stage()} after {limit:g} s (`start_timeout`)")
            if now - looked_at > 1:
                stage, looked_at = self.log.stage(), now
                if stage != shown or now - shown_at > 30:
                    logger.info("%s: %s (%.0f s)", self.name, stage, now - began)
                    shown, shown_at = stage, now
            await asyncio.sleep(_TICK)
        logger.info("%s: ready after %.0f s", self.name, time.monotonic() - began)
        self._enter("ready")

    async def _serve(self, process: Process) -> None:
        health = asyncio.create_task(self._until_silent())
        duties = asyncio.create_task(self._follow_wishes())
        try:
            while not (health.done() or duties.done()):
                self._check_alive(process)
                await asyncio.sleep(_TICK)
            # A broken connection is only the symptom if the process is on its way out.
            await until(lambda: process.status() is not None, 1)
            self._check_alive(process)
            raise Fault((health if health.done() else duties).result())
        finally:
            health.cancel()
            duties.cancel()

    def _check_alive(self, process: Process) -> None:
        if (status := process.status()) is not None:
            raise Fault(self.log.cause_of_exit(status))

    async def _until_silent(self) -> str:
        heard = time.monotonic()
        while time.monotonic() - heard < SILENT_FOR:
            await asyncio.sleep(CHECK_EVERY)
            await self.log.rotate_if_full()
            if await self.get("/health") is not None:
                heard = time.monotonic()
        return f"failed its health checks for {SILENT_FOR:g} s"

    async def _follow_wishes(self) -> str:
        """Returns only if the engine has to be restarted, with the reason."""
        while self.state != "starting":
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK):
                    await self._nudge.wait()
            self._nudge.clear()
            idle = 0 if self.in_flight else time.monotonic() - self.last_used
            if self.spec.sleep_after and idle > self.spec.sleep_after:
                self.sleep()
            if self.state == "draining" and self.in_flight and time.monotonic() > self._drain_until:
                logger.warning("%s: stays awake for its %d requests", self.name, self.in_flight)
                self._enter("ready")
            try:
                if self.state == "draining" and not self.in_flight:
                    # A background response is in flight with no connection to show for it.
                    if error := await self._post("/sleep?level=1&mode=wait"):
                        return f"could not sleep: {error}"
                    self.sleeps += 1
                    logger.info("%s: asleep", self.name)
                    self._enter("sleeping")
                if self.state == "sleeping" and self._wake_wanted:
                    await self._wake_up()
            except (aiohttp.ClientError, TimeoutError):
                break
        return "stopped answering on its socket"

    async def _wake_up(self) -> None:
        began = time.monotonic()
        self._enter("waking")
        error = await self._post("/wake_up")
        self._wake_wanted = False
        if error:
            self.failed_wakes += 1
            self._enter("sleeping", f"{self.name} could not wake: {error}")
            logger.error("%s", self.error)
        else:
            logger.info("%s: awake after %.2f s", self.name, time.monotonic() - began)
            self._enter("ready")

    async def _read_cards(self) -> bool:
        with suppress(aiohttp.ClientError, TimeoutError):
            if await self.get("/health") is not None:
                async with self.session.get("/v1/models", timeout=_CHECK_TIMEOUT) as response:
                    response.raise_for_status()
                    self.cards = (await response.json())["data"]
                    return True
        return False

    async def get(self, path: str) -> bytes | None:
        """The body of a prompt, successful answer, or else None."""
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self.session.get(path, timeout=_CHECK_TIMEOUT) as response:
                return await response.read() if response.ok else None
        return None

    async def _post(self, path: str) -> str:
        """Returns the engine's complaint, if any."""
        timeout = aiohttp.ClientTimeout(total=self._site.config.start_timeout)
        async with self.session.post(path, timeout=timeout) as response:
            return "" if response.ok else printable(await response.text()) or str(response.status)
