"""The set of models that is being served, and changes to it."""

import asyncio
import hmac
import logging
import os
from collections.abc import Mapping
from contextlib import suppress

from kvcached.errors import KvcachedError, SettingError
from kvcached.serve.config import Config, ModelSpec
from kvcached.serve.model import Model
from kvcached.serve.process import until
from kvcached.serve.refusal import Refusal
from kvcached.serve.replica import Replica, Site

logger = logging.getLogger(__name__)

_FIXED_AT_START = "listen", "grpc", "budget", "logs", "max_body"


class Fleet:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.models: dict[str, Model] = {}
        self.phase = "starting"
        """Then `serving`, once each model of the file is up or has failed, and then `stopping`."""
        self._added: set[str] = set()
        self._changing = asyncio.Lock()
        self._inherited_keys = tuple(filter(None, [os.environ.get("VLLM_API_KEY")]))

    @property
    def replicas(self) -> list[Replica]:
        return [replica for model in self.models.values() for replica in model.replicas]

    @property
    def keys(self) -> tuple[str, ...]:
        return self.site.config.api_keys or self._inherited_keys

    @property
    def is_healthy(self) -> bool:
        """One model that is being added or has failed must not take the others out of service."""
        return self.phase == "serving" and any(model.is_up for model in self.models.values())

    @property
    def is_ready(self) -> bool:
        """As KServe defines it: every model can answer."""
        return self.phase == "serving" and all(model.is_up for model in self.models.values())

    def accepts(self, headers: Mapping[str, str]) -> bool:
        """Whether a request's headers, or its gRPC metadata, carry a key if one is needed."""
        if not (keys := self.keys):
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [
            token.strip() if scheme.lower() == "bearer" else "",
            headers.get("x-api-key", ""),
        ]
        return any(
            hmac.compare_digest(os.fsencode(each), os.fsencode(key))
            for each in offered
            for key in keys
        )

    def authenticate(self, headers: Mapping[str, str]) -> None:
        if not self.accepts(headers):
            message = "Send a valid API key, as `Authorization: Bearer KEY`."
            raise Refusal(401, message, "invalid_api_key")

    def find(self, name: str) -> Model:
        """The model of this name, or the one that has a LoRA adapter of this name."""
        if self.phase == "stopping":
            raise Refusal(503, "The server is shutting down.")
        if model := self.models.get(name):
            return model
        owners = {card["id"]: model for model in self.models.values() for card in model.cards}
        if name in owners:
            return owners[name]
        known = f"The models are: {', '.join(owners)}." if owners else "There are no models."
        raise Refusal(404, f"The model {name[:100]!r} does not exist. {known}", "model_not_found")

    def choose(self, name: str | None) -> Model:
        """As `find`, but a request need not name the only model."""
        if not name and len(self.models) != 1:
            raise Refusal(400, f"Say which `model` to use: {', '.join(self.models)}.")
        return self.find(name or next(iter(self.models)))

    def start(self) -> None:
        for name, spec in self.site.config.models.items():
            self.models[name] = Model(name, spec, self.site)

    async def settle(self) -> None:
        """Wait until every engine has come up, or has failed once."""
        await until(lambda: all(r.state != "starting" or r.restarts for r in self.replicas))
        if self.phase == "starting":
            self.phase = "serving"

    async def add(self, name: str, spec: ModelSpec) -> None:
        async with self._changing:
            if name in self.models:
                raise SettingError(f"{name} is served already. Remove it, or choose another name.")
            await self._change(self._specs() | {name: spec})
            self._added.add(name)

    async def remove(self, name: str) -> None:
        async with self._changing:
            await self._change({n: spec for n, spec in self._specs().items() if n != name})
            self._added.discard(name)

    async def reload(self, config: Config) -> None:
        async with self._changing:
            for key in _FIXED_AT_START:
                if getattr(config, key) != getattr(self.site.config, key):
                    raise SettingError(f"`{key}` cannot change while serving. Restart for that.")
            names = self._added - config.models.keys()
            added = {name: spec for name, spec in self._specs().items() if name in names}
            await self._change(config.models | added)
            self.site.config, self._added = config, names

    async def stop(self) -> None:
        self.phase = "stopping"
        # Requests that wait for a wake were accepted, so they are served too.
        await until(
            lambda: not any(model.queue and model.is_up for model in self.models.values()),
            self.site.config.drain_timeout,
        )
        for model in self.models.values():
            model.retire()
        await until(lambda: not self.site.tasks)

    def _specs(self) -> dict[str, ModelSpec]:
        return {name: model.spec for name, model in self.models.items()}

    async def _change(self, wanted: dict[str, ModelSpec]) -> None:
        """All or nothing: what is new must start before anything is removed."""
        before = self._specs()
        new = {name: spec for name, spec in wanted.items() if before.get(name) != spec}
        try:
            for name, spec in new.items():
                await self._configure(name, spec)
            await asyncio.gather(*(self.models[name].started() for name in new))
        except BaseException:
            for name in new.keys() & self.models.keys():
                if name in before:
                    with suppress(KvcachedError):
                        await self._configure(name, before[name])
                else:
                    self.models.pop(name).retire()
            raise
        leaving = [t for name in before.keys() - wanted for t in self.models.pop(name).retire()]
        if leaving:
            await asyncio.wait(leaving)

    async def _configure(self, name: str, spec: ModelSpec) -> None:
        if self.phase == "stopping":
            raise KvcachedError("The server is shutting down.")
        if name in self.models:
            await self.models[name].configure(spec)
        else:
            self.models[name] = Model(name, spec, self.site)
