"""The OpenAI-compatible front end."""

import asyncio
import functools
import re
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from http import HTTPStatus

import aiohttp
import msgspec
from aiohttp import web
from python_multipart import FormParser
from python_multipart.multipart import Field, parse_options_header

from kvcached.serve import metrics, realtime
from kvcached.serve.fleet import Fleet
from kvcached.serve.refusal import Refusal
from kvcached.serve.replica import Replica
from kvcached.sizes import MiB, format_size

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

ROUTES = """
    /v1/completions /v1/chat/completions /v1/chat/completions/batch /v1/responses
    /v1/messages /v1/messages/count_tokens /cohere/v2/chat /inference/v1/generate
    /v1/embeddings /v2/embed /pooling /classify /score /v1/score /generative_scoring
    /rerank /v1/rerank /v2/rerank /tokenize /detokenize /v1/decisions /v1/systemone
    /v1/audio/transcriptions /v1/audio/translations /invocations
""".split()  # noqa: SIM905
"""All that is forwarded. Engines also have vLLM's development routes, which must stay private."""

_OPEN = {"/health", "/v2/health/live", "/v2/health/ready"}
_PER_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
_NOT_SENT = _PER_HOP | {
    *("host", "expect", "content-length", "content-encoding"),
    *("authorization", "proxy-authorization", "x-api-key"),
}
_RESPONSE_ID = r"[\w-]{1,200}"
_WHOLE_BELOW = MiB


class _Routing(msgspec.Struct):
    """Decoding only this skips the rest of a body without building it."""

    model: str | None = None
    previous_response_id: str | None = None


_decode_routing = msgspec.json.Decoder(_Routing).decode


def create_app(fleet: Fleet) -> web.Application:
    gateway = _Gateway(fleet)
    app = web.Application(client_max_size=fleet.site.config.max_body, middlewares=[gateway.guard])
    app.add_routes(web.post(path, gateway.forward) for path in ROUTES)
    app.add_routes(
        [
            web.get("/v1/models", gateway.models),
            web.get("/v1/models/{name:.+}", gateway.model),
            web.get("/v1/responses/{id:" + _RESPONSE_ID + "}", gateway.stored_response),
            web.post("/v1/responses/{id:" + _RESPONSE_ID + "}/cancel", gateway.stored_response),
            web.get(realtime.PATH, functools.partial(realtime.relay, fleet)),
            web.get("/health", gateway.health),
            web.get("/metrics", gateway.metrics),
        ]
    )
    return app


async def stream(
    request: web.Request, response: web.StreamResponse, chunks: AsyncIterable[bytes]
) -> web.StreamResponse:
    try:
        await response.prepare(request)
        async for chunk in chunks:
            await response.write(chunk)
    except (aiohttp.ClientError, ConnectionError):
        # One side has gone. Ending the body properly would pass half an answer off as a whole one.
        if request.transport:
            request.transport.close()
    return response


class _Gateway:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        limit = request.client_max_size
        try:
            if request.path not in _OPEN:
                self._fleet.authenticate(request.headers)
            if (size := request.content_length or 0) > limit:
                raise web.HTTPRequestEntityTooLarge(limit, size)
            return await handler(request)
        except Refusal as refusal:
            return _error(request, refusal)
        except web.HTTPRequestEntityTooLarge:
            message = f"The body is larger than {format_size(limit)}, the server's `max_body`."
            return _error(request, Refusal(413, message))
        except web.RequestPayloadError:
            return _error(request, Refusal(400, "The body is not encoded as its headers say."))
        except web.HTTPClientError as error:
            message = f"{request.method} {request.path[:100]} is not served here."
            return _error(request, Refusal(error.status, message))

    async def forward(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        if request.content_type == "multipart/form-data":
            routing = await asyncio.to_thread(_read_form, request.headers["content-type"], body)
        else:
            try:
                routing = _decode_routing(body)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                raise Refusal(400, f"The body is not a valid JSON request: {error}.") from None
        model, holder = self._fleet.choose(routing.model), None
        if routing.previous_response_id and len(model.replicas) > 1:
            holder = await _holder_of(routing.previous_response_id, model.replicas)
        headers = _without(request.headers, _NOT_SENT)
        path = request.rel_url.raw_path_qs
        async with model.call("POST", path, body, headers, holder) as upstream:
            return await _relay(request, upstream)

    async def stored_response(self, request: web.Request) -> web.StreamResponse:
        """These routes name no model. A front end answers them even while its engine sleeps."""
        if holder := await _holder_of(request.match_info["id"], self._fleet.replicas):
            path = request.rel_url.raw_path_qs
            try:
                async with holder.session.request(request.method, path) as upstream:
                    return await _relay(request, upstream)
            except aiohttp.ClientError:
                raise Refusal(502, f"The engine of {holder.name} ended mid-request.") from None
        raise Refusal(404, f"No model has stored the response {request.match_info['id']!r}.")

    async def models(self, request: web.Request) -> web.Response:
        cards = [
            card | {"state": model.state}
            for model in self._fleet.models.values()
            for card in model.cards
        ]
        return web.json_response({"object": "list", "data": cards})

    async def model(self, request: web.Request) -> web.Response:
        model = self._fleet.find(name := request.match_info["name"])
        card = next(card for card in model.cards if card["id"] == name)
        return web.json_response(card | {"state": model.state})

    async def health(self, request: web.Request) -> web.Response:
        fleet = self._fleet
        body: dict[str, object] = {"status": fleet.phase}
        if fleet.accepts(request.headers):
            body["models"] = {name: model.state for name, model in fleet.models.items()}
        return web.json_response(body, status=200 if fleet.is_healthy else 503)

    async def metrics(self, request: web.Request) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=await metrics.page(self._fleet), headers={"Content-Type": kind})


async def _relay(request: web.Request, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
    headers = _without(upstream.headers, _PER_HOP)
    if upstream.content_length is not None and upstream.content_length < _WHOLE_BELOW:
        return web.Response(status=upstream.status, headers=headers, body=await upstream.read())
    response = web.StreamResponse(status=upstream.status, headers=headers)
    return await stream(request, response, upstream.content.iter_any())


async def _holder_of(response_id: str, replicas: list[Replica]) -> Replica | None:
    if not re.fullmatch(_RESPONSE_ID, response_id):
        return None
    up = [replica for replica in replicas if replica.is_up]
    found = await asyncio.gather(*(replica.get(f"/v1/responses/{response_id}") for replica in up))
    return next((replica for replica, body in zip(up, found, strict=True) if body), None)


def _without(headers: Mapping[str, str], names: set[str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in names}


def _read_form(content_type: str, body: bytes) -> _Routing:
    fields: list[Field] = []
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    try:
        parser = FormParser(
            "multipart/form-data",
            fields.append,
            None,
            boundary=boundary,
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.write(body)
        parser.finalize()
        names = [(field.value or b"").decode() for field in fields if field.field_name == b"model"]
    except ValueError as error:
        raise Refusal(400, f"The body is not a valid form: {error}.") from None
    return _Routing(names[-1] if names else None)


def _error(request: web.Request, refusal: Refusal) -> web.Response:
    error: object = str(refusal)
    is_kserve = request.path.startswith("/v2") and request.path not in ROUTES
    if not is_kserve:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        code = refusal.code or HTTPStatus(refusal.status).name.lower()
        error = {"message": error, "type": kind, "param": None, "code": code}
    hints = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return web.json_response(
        {"error": error}, status=refusal.status, headers=hints.get(refusal.status)
    )
