"""KServe v2 over gRPC."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import grpc
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc

from kvcached.errors import KvcachedError
from kvcached.serve.fleet import Fleet
from kvcached.serve.kserve.inference import SERVER, Inference, Target
from kvcached.serve.kserve.model_config import OUTPUT, VERSION, metadata
from kvcached.serve.kserve.tensors import Tensor, pack
from kvcached.serve.refusal import Refusal
from kvcached.serve.values import Address

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    502: grpc.StatusCode.UNAVAILABLE,
    503: grpc.StatusCode.UNAVAILABLE,
}
_LONGEST_DETAILS = 1000
"""Details travel in a header, and clients drop a call whose headers are too long."""

Method = Callable[["_Service", Any, Any], Awaitable[Any]]


@asynccontextmanager
async def serving(fleet: Fleet, address: Address) -> AsyncIterator[Address]:
    options = {
        "grpc.max_receive_message_length": fleet.site.config.max_body,
        # Otherwise a second server binds the same port without complaint, and takes half the calls.
        "grpc.so_reuseport": 0,
    }
    server = grpc.aio.server(options=list(options.items()))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(_Service(fleet), server)
    try:
        port = server.add_insecure_port(str(address))
    except RuntimeError:
        raise KvcachedError(
            f"Cannot listen on {address}. Choose another address with `grpc`."
        ) from None
    await server.start()
    try:
        yield Address(address.host, port)
    finally:
        await server.stop(grace=1)


def _guarded(method: Method) -> Method:
    @functools.wraps(method)
    async def call(self: "_Service", request: Any, context: Any) -> Any:
        try:
            self.fleet.authenticate(dict(context.invocation_metadata()))
            return await method(self, request, context)
        except Refusal as refusal:
            code = _CODES.get(refusal.status, grpc.StatusCode.INTERNAL)
            await context.abort(code, str(refusal)[:_LONGEST_DETAILS])

    return call


class _Service(service_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet

    async def ServerLive(self, request: Any, context: Any) -> Any:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, request: Any, context: Any) -> Any:
        return pb.ServerReadyResponse(ready=self.fleet.is_ready)

    @_guarded
    async def ServerMetadata(self, request: Any, context: Any) -> Any:
        return pb.ServerMetadataResponse(**SERVER)

    @_guarded
    async def ModelReady(self, request: Any, context: Any) -> Any:
        # Clients poll this for a model that is yet to be added, so an unknown one is no error.
        with suppress(Refusal):
            target = Target(self.fleet, request.name, request.version)
            return pb.ModelReadyResponse(ready=target.model.is_up)
        return pb.ModelReadyResponse(ready=False)

    @_guarded
    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        target = Target(self.fleet, request.name, request.version)
        return pb.ModelMetadataResponse(**metadata(target.name, target.signature))

    @_guarded
    async def ModelConfig(self, request: Any, context: Any) -> Any:
        target = Target(self.fleet, request.name, request.version)
        return pb.ModelConfigResponse(config=target.config)

    @_guarded
    async def ModelInfer(self, request: Any, context: Any) -> Any:
        inference = self._inference(request, can_stream=False)
        return _response(request, inference, await inference.result())

    @_guarded
    async def ModelStreamInfer(self, requests: Any, context: Any) -> None:
        """The requests of a stream run side by side. Their `id` tells the responses apart."""
        # As in Triton, an error is one more message unless the client asks for a status.
        strict = dict(context.invocation_metadata()).get("triton_grpc_error") == "true"
        writing = asyncio.Lock()
        room = asyncio.Semaphore(self.fleet.site.config.max_requests)

        async def send(response: Any, final: bool, error: str = "") -> None:
            response.parameters["triton_final_response"].bool_param = final
            message = pb.ModelStreamInferResponse(infer_response=response, error_message=error)
            async with writing:
                await context.write(message)

        async def answer(request: Any) -> None:
            try:
                inference = self._inference(request, can_stream=True)
                async with aclosing(inference.responses()) as responses:
                    async for texts, final in responses:
                        await send(_response(request, inference, texts), final)
            except Refusal as refusal:
                if strict:
                    raise
                await send(pb.ModelInferResponse(id=request.id), True, str(refusal))
            finally:
                room.release()

        try:
            async with asyncio.TaskGroup() as group:
                async for request in requests:
                    await room.acquire()
                    group.create_task(answer(request))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _inference(self, request: Any, *, can_stream: bool) -> Inference:
        target = Target(self.fleet, request.model_name, request.model_version)
        raw = request.raw_input_contents
        if raw and (
            len(raw) != len(request.inputs) or any(i.contents.ByteSize() for i in request.inputs)
        ):
            raise Refusal(400, "Give every input in raw_input_contents, or every one in contents.")
        inputs = [
            Tensor(each.name, each.datatype, each.shape, raw[index] if raw else _typed(each))
            for index, each in enumerate(request.inputs)
        ]
        parameters = {
            name: getattr(value, kind)
            for name, value in request.parameters.items()
            if (kind := value.WhichOneof("parameter_choice"))
        }
        outputs = [output.name for output in request.outputs]
        return Inference(target, inputs, parameters, outputs, can_stream=can_stream)


def _typed(tensor: Any) -> Any:
    contents = tensor.contents
    return contents.bool_contents if tensor.datatype == "BOOL" else contents.bytes_contents


def _response(request: Any, inference: Inference, texts: list[str]) -> Any:
    response = pb.ModelInferResponse(
        model_name=request.model_name,
        model_version=VERSION,
        id=request.id,
        raw_output_contents=[pack(texts)],
    )
    response.outputs.add(name=OUTPUT, datatype="BYTES", shape=inference.shape)
    return response
