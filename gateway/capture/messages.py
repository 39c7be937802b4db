"""Requests and replies as KServe's messages, each after its length."""

import functools
import math
import struct
from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from gateway.tensors.tensor import (
    BYTES,
    DTYPES,
    Buffer,
    Parameters,
    Reply,
    Request,
    Shape,
    Tensor,
    byte_size,
    is_shape,
)

Parts = tuple[int, list[Buffer]]  # a message's size, and what to join to get it

NO_PARTS: Parts = 0, []
_LENGTH = struct.Struct("<I")
_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_MOST_EMPTY_LISTS = 2**26


def request_parts(request: Request, parameters: Parameters) -> Parts:
    head = b""
    if parameters or request.outputs:
        message = ModelInferRequest()
        _set(message.parameters, parameters)
        for name, own in request.outputs.items():
            _set(message.outputs.add(name=name).parameters, own)
        head = message.SerializeToString()
    return _pack(head, request.inputs, True)


def reply_parts(reply: Reply) -> Parts:
    head = b""
    if reply.parameters:
        message = ModelInferResponse()
        _set(message.parameters, reply.parameters)
        head = message.SerializeToString()
    return _pack(head, reply.outputs, False)


def _pack(head: bytes, tensors: list[Tensor], is_input: bool) -> Parts:
    """Protobuf merges messages that follow each other, so each tensor's data is copied once."""
    parts: list[Buffer] = [b"", head]
    size = len(head)
    for tensor in tensors:
        head = _head(is_input, tensor.name, tensor.datatype, tensor.shape, tensor.size)
        size += len(head) + tensor.size
        parts.append(head)
        parts += tensor.chunks
    parts[0] = _LENGTH.pack(size)
    return size, parts


@functools.lru_cache(1024)
def _head(is_input: bool, name: str, datatype: str, shape: Shape, size: int) -> bytes:
    """A message with this one tensor, up to where its data begins."""
    entry = {"name": name, "datatype": datatype, "shape": shape}
    if is_input:
        message = ModelInferRequest(inputs=[entry], raw_input_contents=[b""])
    else:
        message = ModelInferResponse(outputs=[entry], raw_output_contents=[b""])
    head = bytearray(message.SerializeToString()[:-1])  # its last byte is the data's length
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size])


def _set(target: Any, parameters: Parameters) -> None:
    for key, value in parameters.items():
        unsigned = type(value) is int and value >= 2**63
        setattr(target[key], "uint64_param" if unsigned else _FIELDS[type(value)], value)


def unpack_requests(data: bytes) -> list[Request]:
    """Raises ValueError for what is not such a list."""
    return [
        Request(
            _tensors(message.inputs, message.raw_input_contents),
            {entry.name: _get(entry.parameters) for entry in message.outputs},
            _get(message.parameters),
        )
        for message in _messages(ModelInferRequest, data)
    ]


def unpack_replies(data: bytes, version: str) -> list[Reply]:
    return [
        Reply(version, _tensors(each.outputs, each.raw_output_contents), _get(each.parameters))
        for each in _messages(ModelInferResponse, data)
    ]


def _messages(kind: Any, data: bytes) -> Iterator[Any]:
    end = 0
    try:
        while end < len(data):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            yield kind.FromString(data[start:end])
    except (DecodeError, struct.error) as error:
        raise ValueError(error) from None


def _tensors(entries: Iterable[Any], contents: Iterable[bytes]) -> list[Tensor]:
    tensors = []
    for entry, data in zip(entries, contents, strict=True):
        datatype, shape = entry.datatype, tuple(entry.shape)
        if not (is_shape(shape) and (datatype == BYTES or datatype in DTYPES)):
            raise ValueError("a tensor has no datatype or shape")
        tensor = Tensor(entry.name, datatype, shape, [data])
        if byte_size(datatype, shape, data) > len(data):
            raise ValueError("a tensor's data is shorter than its shape")
        if not tensor.count and math.prod(filter(None, shape)) > _MOST_EMPTY_LISTS:
            raise ValueError("an empty tensor has huge axes")
        tensors.append(tensor)
    return tensors


def _get(parameters: Any) -> Parameters:
    return {
        key: getattr(parameters[key], field)
        for key in sorted(parameters)
        if (field := parameters[key].WhichOneof("parameter_choice"))
    }
