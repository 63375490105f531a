"""KServe v2 over HTTP, with Triton's binary tensor and generate extensions."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from google.protobuf import json_format

from kvcached.serve.fleet import Fleet
from kvcached.serve.gateway import stream
from kvcached.serve.kserve.inference import SERVER, Inference, Target
from kvcached.serve.kserve.model_config import DATATYPES, OUTPUT, VERSION, metadata, shape_of
from kvcached.serve.kserve.tensors import Tensor, inputs_of, pack
from kvcached.serve.refusal import Refusal

_JSON_LENGTH = "Inference-Header-Content-Length"
T = TypeVar("T")


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] = []
    parameters: dict[str, Any] = {}


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] = {}


class _InferRequest(msgspec.Struct):
    inputs: list[_Input]
    id: str = ""
    outputs: list[_Output] = []
    parameters: dict[str, Any] = {}


def routes(fleet: Fleet) -> list[web.RouteDef]:
    front = _Front(fleet)
    table = [
        web.get("/v2", front.server_metadata),
        web.get("/v2/health/live", front.live),
        web.get("/v2/health/ready", front.ready),
    ]
    # A name may hold slashes, so the longer patterns come first.
    for model in ("/v2/models/{name:.+}/versions/{version}", "/v2/models/{name:.+}"):
        table += [
            web.get(f"{model}/ready", front.model_ready),
            web.get(f"{model}/config", front.model_config),
            web.post(f"{model}/infer", front.infer),
            web.post(f"{model}/generate", front.generate),
            web.post(f"{model}/generate_stream", front.generate_stream),
            web.get(model, front.model_metadata),
        ]
    return table


class _Front:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def server_metadata(self, request: web.Request) -> web.Response:
        return web.json_response(SERVER)

    async def live(self, request: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def ready(self, request: web.Request) -> web.Response:
        return _readiness(self._fleet.is_ready, live=True)

    async def model_ready(self, request: web.Request) -> web.Response:
        target = self._target(request)
        return _readiness(target.model.is_up, name=target.name)

    async def model_metadata(self, request: web.Request) -> web.Response:
        target = self._target(request)
        return web.json_response(metadata(target.name, target.signature))

    async def model_config(self, request: web.Request) -> web.Response:
        return web.json_response(_as_json(self._target(request).config))

    async def infer(self, request: web.Request) -> web.Response:
        target, body = self._target(request), await request.read()
        length = request.headers.get(_JSON_LENGTH, str(len(body)))
        if not (length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
            raise Refusal(400, f"{_JSON_LENGTH} must be a number of bytes within the body.")
        asked = _decode(body[: int(length)], _InferRequest)
        inputs = _tensors(asked.inputs, body[int(length) :])
        names = [output.name for output in asked.outputs]
        inference = Inference(target, inputs, asked.parameters, names, can_stream=False)
        texts = await inference.result()
        output: dict[str, Any] = {"name": OUTPUT, "datatype": "BYTES", "shape": inference.shape}
        answer = _heading(target, asked.id) | {"outputs": [output]}
        binary = asked.parameters.get("binary_data_output")
        if asked.outputs:
            binary = asked.outputs[0].parameters.get("binary_data", binary)
        if not binary:
            output["data"] = texts
            return _json(answer)
        output["parameters"] = {"binary_data_size": len(raw := pack(texts))}
        head = msgspec.json.encode(answer)
        return web.Response(body=head + raw, headers={_JSON_LENGTH: str(len(head))})

    async def generate(self, request: web.Request) -> web.Response:
        inference, heading = await self._generation(request, can_stream=False)
        return _json(_generated(heading, await inference.result()))

    async def generate_stream(self, request: web.Request) -> web.StreamResponse:
        inference, heading = await self._generation(request, can_stream=True)
        async with aclosing(inference.responses()) as responses:
            # An error before the first response is still an HTTP status.
            first, _ = await anext(responses)

            async def events() -> AsyncIterator[bytes]:
                yield _event(_generated(heading, first))
                try:
                    async for texts, _ in responses:
                        yield _event(_generated(heading, texts))
                except Refusal as refusal:
                    yield _event({"error": str(refusal)})

            headers = {"Content-Type": "text/event-stream; charset=utf-8"}
            return await stream(request, web.StreamResponse(headers=headers), events())

    def _target(self, request: web.Request) -> Target:
        return Target(
            self._fleet, request.match_info["name"], request.match_info.get("version", "")
        )

    async def _generation(
        self, request: web.Request, *, can_stream: bool
    ) -> tuple[Inference, dict[str, Any]]:
        """A property that names an input is that tensor. Any other is a parameter."""
        target = self._target(request)
        properties = _decode(await request.read(), dict[str, Any])
        request_id, nested = properties.pop("id", ""), properties.pop("parameters", {})
        if not isinstance(nested, dict) or not isinstance(request_id, str):
            raise Refusal(400, "`parameters` must be an object, and `id` a string.")
        properties |= nested
        inputs = []
        for name, declared in inputs_of(target.signature).items():
            if (value := properties.pop(name, None)) is not None:
                if name == "sampling_parameters" and isinstance(value, dict):
                    value = msgspec.json.encode(value)
                shape = [1] * len(shape_of(target.signature, declared))
                inputs.append(Tensor(name, DATATYPES[declared.data_type], shape, _flat([value])))
        inference = Inference(target, inputs, properties, can_stream=can_stream)
        return inference, _heading(target, request_id)


def _readiness(ready: bool, **fields: object) -> web.Response:
    # Triton's clients and Kubernetes read the status, and KServe's clients the body.
    return web.json_response({**fields, "ready": ready}, status=200 if ready else 400)


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


def _event(value: object) -> bytes:
    return b"data: %s\n\n" % msgspec.json.encode(value)


def _decode(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Refusal(400, f"The body is not a valid request: {error}.") from None


def _heading(target: Target, request_id: str) -> dict[str, Any]:
    heading = {"model_name": target.name, "model_version": VERSION}
    return heading | {"id": request_id} if request_id else heading


def _generated(heading: dict[str, Any], texts: list[str]) -> dict[str, Any]:
    return heading | {OUTPUT: texts[0] if len(texts) == 1 else texts}


def _flat(data: list[Any]) -> list[Any]:
    """Data may be nested like its shape, and every shape that we serve has one element."""
    while len(data) == 1 and isinstance(data[0], list):
        data = data[0]
    return data


def _tensors(inputs: list[_Input], binary: bytes) -> list[Tensor]:
    tensors, start = [], 0
    for each in inputs:
        contents: bytes | list[Any] = _flat(each.data)
        if (size := each.parameters.get("binary_data_size")) is not None:
            if not isinstance(size, int) or size < 0:
                raise Refusal(400, "binary_data_size must be a number of bytes.")
            contents, start = binary[start : start + size], start + size
        tensors.append(Tensor(each.name, each.datatype, each.shape, contents))
    if start != len(binary):
        raise Refusal(400, f"The inputs declare {start} bytes of binary data, not {len(binary)}.")
    return tensors


def _as_json(config: Any) -> dict[str, Any]:
    """As Triton writes it: with defaults, and with numbers where protobuf's JSON has strings."""
    plain = json_format.MessageToDict(
        config, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    _restore_integers(plain, config.DESCRIPTOR)
    return plain


def _restore_integers(plain: dict[str, Any], descriptor: Any) -> None:
    for key, value in plain.items():
        field = descriptor.fields_by_name[key]
        if field.cpp_type in (field.CPPTYPE_INT64, field.CPPTYPE_UINT64):
            plain[key] = list(map(int, value)) if isinstance(value, list) else int(value)
        elif kind := field.message_type:
            if kind.GetOptions().map_entry:
                kind, value = kind.fields_by_name["value"].message_type, list(value.values())
            for item in value if isinstance(value, list) else [value]:
                if kind:
                    _restore_integers(item, kind)
