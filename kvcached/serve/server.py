"""`kvctl serve` from start to end."""

import asyncio
import gc
import logging
import os
import resource
import signal
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import uvloop
from aiohttp import web

from kvcached import extras
from kvcached.errors import KvcachedError
from kvcached.serve import config, gateway, pressure, rendezvous
from kvcached.serve.commands import Commands
from kvcached.serve.config import Config
from kvcached.serve.fleet import Fleet
from kvcached.serve.placement import Placer, visible_gpus
from kvcached.serve.replica import Site
from kvcached.serve.values import Address
from kvcached.settings import Settings

logger = logging.getLogger(__name__)

_BACKLOG = 4096


def check(file: Path) -> tuple[Config, list[str]]:
    """The file's contents and this machine's GPUs, or else the mistakes as a SettingError."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger(__package__).setLevel(logging.INFO)
    Settings.from_environment()
    gpus = visible_gpus()
    checked = config.load(file, len(gpus))
    for warning in config.warnings(checked):
        logger.warning("%s", warning)
    return checked, gpus


def serve(file: Path) -> None:
    checked, gpus = check(file)
    extras.require("vllm")
    # A stream takes two descriptors, and the usual soft limit is 1024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    logs = checked.logs or state / "kvcached" / f"{file.stem}-{rendezvous.digest(file)}"
    with rendezvous.claim(file) as sockets:
        if not gpus:
            logger.info("There is no GPU to use, so models run on the CPU (KVCACHED_CPU=1).")
        uvloop.run(_Server(file.absolute(), Site(checked, Placer(gpus), sockets, logs)).run())


class _Server:
    def __init__(self, file: Path, site: Site) -> None:
        self._site, self._fleet = site, Fleet(site)
        self._commands = Commands(self._fleet, file)
        self._chores: set[asyncio.Task[None]] = set()
        self._interrupted = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._interrupt)
        loop.add_signal_handler(signal.SIGHUP, lambda: self._begin(self._reload()))
        async with AsyncExitStack() as stack:
            await self._listen(stack)
            # Full collections would otherwise walk every imported module, in mid-request.
            gc.freeze()
            stack.push_async_callback(self._fleet.stop)
            self._fleet.start()
            self._begin(self._announce())
            # On the CPU, sleep frees only the cache, which the ledger takes back anyway.
            if self._site.placer.gpus:
                self._begin(pressure.relieve(self._fleet))
            await self._interrupted.wait()
            logger.info("Finishing the requests in flight. Press Ctrl-C again to stop at once.")

    async def _listen(self, stack: AsyncExitStack) -> None:
        settings, addresses = self._site.config, self._commands.addresses
        app = gateway.create_app(self._fleet)
        if not extras.missing("kserve"):
            from kvcached.serve.kserve import http_front

            app.add_routes(http_front.routes(self._fleet))
        public = await _runner(app, stack)
        try:
            await web.TCPSite(public, *settings.listen, backlog=_BACKLOG).start()
        except OSError as error:
            raise KvcachedError(
                f"Cannot listen on {settings.listen}: {os.strerror(error.errno or 0)}. "
                "Choose another address with `listen`."
            ) from None
        addresses["listen"] = str(Address(*public.addresses[0][:2]))
        logger.info("Listening on http://%s", addresses["listen"])
        if settings.grpc:
            from kvcached.serve.kserve import grpc_front

            bound = await stack.enter_async_context(grpc_front.serving(self._fleet, settings.grpc))
            addresses["grpc"] = str(bound)
            logger.info("Listening for gRPC on %s", bound)
        for address in filter(None, (settings.listen, settings.grpc)):
            if not address.is_loopback and not self._fleet.keys:
                logger.warning(
                    "Anyone who can reach %s can use the models. Set `api_keys`.", address
                )
        private = await _runner(self._commands.create_app(), stack)
        await web.UnixSite(private, self._site.sockets / rendezvous.CONTROL).start()

    async def _announce(self) -> None:
        await self._fleet.settle()
        if self._fleet.phase == "serving":
            states = ", ".join(f"{name} ({m.state})" for name, m in self._fleet.models.items())
            address = self._commands.addresses["listen"]
            logger.info("Serving %s at http://%s/v1", states or "no models", address)

    async def _reload(self) -> None:
        with suppress(KvcachedError):  # It has been logged.
            await self._commands.reload()

    def _begin(self, chore: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    def _interrupt(self) -> None:
        if self._interrupted.is_set():
            os._exit(130)  # Each engine's guard kills it.
        self._interrupted.set()


async def _runner(app: web.Application, stack: AsyncExitStack) -> web.AppRunner:
    # Cancelling a handler closes its connection to the engine, which then aborts the request.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    return runner
