"""vLLM's `/v1/realtime` WebSocket, relayed to the model that the client names."""

import asyncio
import time
import uuid
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from kvcached.serve.fleet import Fleet
from kvcached.serve.refusal import Refusal

PATH = "/v1/realtime"
_HEARTBEAT = 60.0
"""A session keeps its model awake, so a client that has vanished must be noticed."""

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class _Event(msgspec.Struct):
    model: str | None = None


async def relay(fleet: Fleet, request: web.Request) -> web.StreamResponse:
    client = web.WebSocketResponse(max_msg_size=request.client_max_size, heartbeat=_HEARTBEAT)
    if not client.can_prepare(request):
        raise Refusal(400, f"{PATH} is a WebSocket.")
    await client.prepare(request)
    with suppress(ConnectionError):
        try:
            await _converse(fleet, client, request.query.get("model"))
        except Refusal as refusal:
            await client.send_json({"type": "error", "error": str(refusal), "code": refusal.code})
            theirs = refusal.status < 500
            await client.close(
                code=WSCloseCode.POLICY_VIOLATION if theirs else WSCloseCode.INTERNAL_ERROR
            )
    return client


async def _converse(fleet: Fleet, client: web.WebSocketResponse, name: str | None) -> None:
    # vLLM's clients name their model only once they have been greeted, so the greeting is ours.
    greeting = {"id": f"sess-{uuid.uuid4().hex}", "created": int(time.time())}
    await client.send_json({"type": "session.created", **greeting})
    first = await client.receive()
    if first.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
        return
    try:
        model = fleet.choose(name or msgspec.json.decode(first.data, type=_Event).model)
    except (msgspec.DecodeError, RecursionError) as error:
        raise Refusal(400, f"The first event is not valid: {error}.") from None
    async with model.connect(PATH) as engine:
        await engine.receive()
        await _send(engine, first)
        pumps = [asyncio.create_task(_pump(*ends)) for ends in ((client, engine), (engine, client))]
        try:
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for pump in pumps:
                pump.cancel()
        if not client.closed:
            code = engine.close_code
            if code not in (WSCloseCode.OK, WSCloseCode.GOING_AWAY):
                raise Refusal(502, f"The engine of {model.name} ended mid-session.")
            await client.close(code=code)


async def _pump(source: Socket, sink: Socket) -> None:
    with suppress(ConnectionError):
        async for message in source:
            await _send(sink, message)


async def _send(sink: Socket, message: aiohttp.WSMessage) -> None:
    if message.type is WSMsgType.TEXT:
        await sink.send_str(message.data)
    elif message.type is WSMsgType.BINARY:
        await sink.send_bytes(message.data)
