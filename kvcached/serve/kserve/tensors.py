"""Tensors on the wire, and whether a request's agree with the model's config."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvcached.serve.kserve.model_config import DATATYPES, DEFAULT, PROMPT, shape_of
from kvcached.serve.refusal import Refusal

_LENGTH = struct.Struct("<I")


@dataclass
class Tensor:
    name: str
    datatype: str
    shape: Sequence[int]
    contents: bytes | Sequence[Any]
    """Raw bytes, or typed elements."""


def pack(texts: Sequence[str]) -> bytes:
    return b"".join(_LENGTH.pack(len(data)) + data for data in map(str.encode, texts))


def read_inputs(config: Any, tensors: Sequence[Tensor]) -> dict[str, Any]:
    """Each input's one element, by name."""
    declared = inputs_of(config)
    values: dict[str, Any] = {}
    for tensor in tensors:
        what = f"The input {tensor.name[:100]!r}"
        if tensor.name not in declared:
            raise Refusal(400, f"{what} is unexpected. The inputs are {', '.join(declared)}.")
        if tensor.name in values:
            raise Refusal(400, f"{what} is given twice.")
        datatype = DATATYPES[declared[tensor.name].data_type]
        if tensor.datatype != datatype:
            raise Refusal(400, f"{what} has datatype {tensor.datatype[:20]!r}, not {datatype}.")
        shape = [1] * len(shape_of(config, declared[tensor.name]))
        if list(tensor.shape) != shape:
            given = list(tensor.shape[:8])
            raise Refusal(400, f"{what} has shape {given}, not {shape}: one element to a request.")
        try:
            values[tensor.name] = _element(tensor)
        except (ValueError, struct.error) as error:
            raise Refusal(400, f"{what} is not one {datatype} element: {error}.") from None
    for name, expected in declared.items():
        if name not in values and (name == PROMPT or not expected.optional):
            raise Refusal(400, f"The input {name!r} is required.")
    return values


def inputs_of(config: Any) -> dict[str, Any]:
    """Triton's vLLM backend adds the inputs that a config leaves out."""
    return {tensor.name: tensor for tensor in (*DEFAULT.input, *config.input)}


def output_shape(config: Any, count: int) -> list[int]:
    [declared] = config.output or DEFAULT.output
    shape = [1] * len(shape_of(config, declared))
    if -1 in declared.dims:
        shape[len(shape) - 1 - list(declared.dims)[::-1].index(-1)] = count
    if math.prod(shape) != count:
        raise Refusal(400, f"n={count} does not fit the dims {list(declared.dims)} of the output.")
    return shape


def _element(tensor: Tensor) -> str | bool:
    contents, is_bool = tensor.contents, tensor.datatype == "BOOL"
    if isinstance(contents, bytes):
        if is_bool:
            return struct.unpack("?", contents)[0]
        if _LENGTH.unpack_from(contents)[0] != len(contents) - _LENGTH.size:
            raise ValueError("its length prefix does not match its size")
        return contents[_LENGTH.size :].decode()
    if len(contents) != 1:
        raise ValueError(f"it has {len(contents)}")
    element = contents[0].decode() if isinstance(contents[0], bytes) else contents[0]
    if not isinstance(element, bool if is_bool else str):
        raise ValueError(f"it is of type {type(element).__name__}")
    return element
