"""What kvctl can ask of a running server, over its private socket."""

import logging
from pathlib import Path
from typing import Any

from aiohttp import web

from kvcached.errors import KvcachedError, SettingError
from kvcached.serve import config
from kvcached.serve.document import Document
from kvcached.serve.fleet import Fleet
from kvcached.serve.refusal import Refusal

logger = logging.getLogger(__name__)


class Commands:
    def __init__(self, fleet: Fleet, file: Path) -> None:
        self._fleet, self._file = fleet, file
        self._gpus = len(fleet.site.placer.gpus)
        self.addresses: dict[str, str] = {}

    def create_app(self) -> web.Application:
        app = web.Application()
        app.router.add_post("/{command:add|remove|sleep|wake|reload|status}", self._handle)
        return app

    async def add(self, name: str, spec: dict[str, Any], folder: str) -> list[str]:
        checked = config.validate(
            Document("add", {"models": {name: spec}}), Path(folder), self._gpus
        )
        await self._fleet.add(name, checked.models[name])
        return config.warnings(checked)

    async def remove(self, name: str) -> None:
        model = self._fleet.find(name)
        if model.name != name:
            raise SettingError(f"{name} is an adapter of {model.name}. Change that model's `args`.")
        await self._fleet.remove(name)

    async def sleep(self, name: str) -> None:
        await self._fleet.find(name).sleep()

    async def wake(self, name: str) -> None:
        await self._fleet.find(name).wake()

    async def reload(self) -> list[str]:
        try:
            checked = config.load(self._file, self._gpus)
            await self._fleet.reload(checked)
        except KvcachedError as error:
            logger.error("Not reloaded; the models stay as they were. %s", error)
            raise
        logger.info("Reloaded %s", self._file)
        for warning in (warnings := config.warnings(checked)):
            logger.warning("%s", warning)
        return warnings

    async def status(self) -> dict[str, Any]:
        engines = [
            {
                "name": replica.name,
                "model": model.spec.model,
                "state": replica.state,
                "pid": replica.pid,
                "in_flight": replica.in_flight,
                "queued": len(model.queue),
                "restarts": replica.restarts,
                "error": replica.error,
                "log": str(replica.log.path),
            }
            for model in self._fleet.models.values()
            for replica in model.replicas
        ]
        return {"status": self._fleet.phase, **self.addresses, "engines": engines}

    async def _handle(self, request: web.Request) -> web.Response:
        command = getattr(self, request.match_info["command"])
        try:
            return web.json_response(await command(**await request.json()))
        except Refusal as error:
            return web.json_response({"error": str(error)}, status=error.status)
        except KvcachedError as error:
            status = 400 if isinstance(error, SettingError) else 500
            return web.json_response({"error": str(error)}, status=status)
