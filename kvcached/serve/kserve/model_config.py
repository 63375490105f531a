"""Triton's ModelConfig: the default one, one from a file, and the metadata that follows."""

from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tritonclient.grpc import model_config_pb2 as pb

from kvcached.errors import SettingError
from kvcached.serve.log import printable

VERSION = "1"
PROMPT, OUTPUT = "text_input", "text_output"
INPUTS = {
    PROMPT: pb.TYPE_STRING,
    "stream": pb.TYPE_BOOL,
    "sampling_parameters": pb.TYPE_STRING,
    "exclude_input_in_output": pb.TYPE_BOOL,
}
DATATYPES = {pb.TYPE_STRING: "BYTES", pb.TYPE_BOOL: "BOOL"}
_SERIALIZED = ".pb", ".binpb", ".bin"

DEFAULT = pb.ModelConfig(
    backend="vllm",
    input=[
        pb.ModelInput(name=name, data_type=kind, dims=[1], optional=name != PROMPT)
        for name, kind in INPUTS.items()
    ],
    output=[pb.ModelOutput(name=OUTPUT, data_type=pb.TYPE_STRING, dims=[-1])],
    model_transaction_policy=pb.ModelTransactionPolicy(decoupled=True),
)


def read_config(path: Path) -> Any:
    config = pb.ModelConfig()
    try:
        if path.suffix.lower() in _SERIALIZED:
            config.ParseFromString(path.read_bytes())
        else:
            text_format.Parse(path.read_text(encoding="utf-8-sig"), config)
        _check(config)
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}.") from None
    except (text_format.ParseError, DecodeError, UnicodeDecodeError) as error:
        raise SettingError(
            f"{path} is not a Triton ModelConfig: {printable(str(error), 200)} "
            f"(a name ending in {', '.join(_SERIALIZED)} means serialized, any other UTF-8 text)."
        ) from None
    except ValueError as error:
        raise SettingError(f"{path}: {error}") from None
    return config


def config_of(name: str, supplied: Any) -> Any:
    if supplied is not None:
        return supplied
    config = pb.ModelConfig(name=name)
    config.MergeFrom(DEFAULT)
    return config


def shape_of(config: Any, tensor: Any) -> list[int]:
    """As clients see it: a config that batches leaves the batch dimension unsaid."""
    return [-1, *tensor.dims] if config.max_batch_size else list(tensor.dims)


def metadata(name: str, config: Any) -> dict[str, Any]:
    def described(tensors: Any) -> list[dict[str, Any]]:
        return [
            {"name": t.name, "datatype": DATATYPES[t.data_type], "shape": shape_of(config, t)}
            for t in tensors
        ]

    # Triton's own sample config lists no tensors, and leaves them to the backend.
    return {
        "name": name,
        "versions": [VERSION],
        "platform": config.platform or config.backend or DEFAULT.backend,
        "inputs": described(config.input or DEFAULT.input),
        "outputs": described(config.output or DEFAULT.output),
    }


def _check(config: Any) -> None:
    if not config.ListFields():
        raise ValueError("it sets no field of a ModelConfig.")
    if config.max_batch_size < 0:
        raise ValueError("max_batch_size is negative.")
    _check_tensors("input", config.input, INPUTS)
    _check_tensors("output", config.output, {OUTPUT: pb.TYPE_STRING})
    if config.input and not any(tensor.name == PROMPT for tensor in config.input):
        raise ValueError(f"the input {PROMPT} is missing.")


def _check_tensors(kind: str, tensors: Any, served: dict[str, int]) -> None:
    names = [tensor.name for tensor in tensors]
    for tensor in tensors:
        what, dims = f"the {kind} {tensor.name!r}", list(tensor.dims)
        if min([*dims, *tensor.reshape.shape], default=0) < -1:
            raise ValueError(f"{what} has a negative dimension other than -1, the wildcard.")
        if tensor.name not in served:
            raise ValueError(f"{what} cannot be served. The {kind}s are {', '.join(served)}.")
        if names.count(tensor.name) > 1:
            raise ValueError(f"{what} is listed twice.")
        if tensor.data_type != served[tensor.name]:
            raise ValueError(f"{what} must be {pb.DataType.Name(served[tensor.name])}.")
        if not dims or not set(dims) <= {1, -1}:
            raise ValueError(f"{what} has dims {dims}, but must fit one element: use [1] or [-1].")
