"""Parses callers' messages within limits, and moves large tensors past protobuf without a copy.

Parsed, a message can take fifty times its size: two bytes are enough for an empty input. So a large
one is first walked field by field, and counted.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from gateway.errors import InvalidRequest, TooLarge
from gateway.tensors.fields import MAX_NAME
from gateway.tensors.offload import MANY, require_thread, stop_if_abandoned
from gateway.tensors.tensor import Buffer

SMALL_MESSAGE = 64 * 1024  # parsed as it is
MAX_TYPED_INTEGERS = 2**24  # each may take one byte on the wire, and eight once it is parsed

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_FEW_FIELDS = 512
_ID = service_pb2.ModelInferRequest.ID_FIELD_NUMBER
_RAW_INPUT = service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_INTEGERS = (
    FieldDescriptor.TYPE_INT32,
    FieldDescriptor.TYPE_INT64,
    FieldDescriptor.TYPE_UINT32,
    FieldDescriptor.TYPE_UINT64,
)


def parse(kind: Any, data: bytes, max_fields: int) -> Any:
    try:
        if len(data) > SMALL_MESSAGE:
            _Counter(max_fields).count(memoryview(data), kind.DESCRIPTOR)
        return kind.FromString(data)
    except DecodeError:
        raise _damaged(kind) from None


def parse_small(kind: Any, data: bytes) -> Any:
    if len(data) > SMALL_MESSAGE:
        raise TooLarge(f"this call takes a message of up to {SMALL_MESSAGE} bytes")
    return parse(kind, data, 0)


def parse_inference(data: bytes, max_fields: int) -> tuple[Any, list[Buffer]]:
    """The request, and its raw_input_contents. Those of a large one are views of `data`."""
    kind = service_pb2.ModelInferRequest
    if len(data) <= SMALL_MESSAGE:
        message = parse(kind, data, max_fields)
        return message, message.raw_input_contents[:]
    view, message, raw, start = memoryview(data), kind(), list[Buffer](), 0
    try:
        if size_without_raw(data) > SMALL_MESSAGE:
            _Counter(max_fields).count(view, kind.DESCRIPTOR)
        for number, payload, begin, end in _fields(view):
            if number == _RAW_INPUT and payload is not None:
                message.MergeFromString(view[start:begin])
                raw.append(payload)
                start = end
        message.MergeFromString(view[start:])
    except DecodeError:
        raise _damaged(kind) from None
    return message, raw


def size_without_raw(data: bytes) -> int:
    """How much of a request must be parsed, at most."""
    size = len(data)
    if size > SMALL_MESSAGE:
        with contextlib.suppress(DecodeError):
            for number, payload, _, _ in itertools.islice(_fields(memoryview(data)), _FEW_FIELDS):
                size -= len(payload) if payload and number == _RAW_INPUT else 0
    return size


def request_id(data: bytes) -> str:
    """The `id` of a request that was refused before it was parsed. Empty if it is not found."""
    with contextlib.suppress(DecodeError):
        for number, payload, _, _ in itertools.islice(_fields(memoryview(data)), _FEW_FIELDS):
            if number == _ID and payload is not None:
                return str(payload[: 4 * MAX_NAME], "utf-8", "replace")
    return ""


def field_prefix(number: int, size: int) -> bytes:
    """What comes before the `size` bytes of a field, whose number must be below 16."""
    prefix = bytearray([number << 3 | _DELIMITED])
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)


def _damaged(kind: Any) -> InvalidRequest:
    return InvalidRequest(
        f"the message is not a valid {kind.DESCRIPTOR.name}: it is cut short, is of another type, "
        "or has a string that is not UTF-8"
    )


class _Counter:
    def __init__(self, max_fields: int) -> None:
        self._max_fields = max_fields
        self._fields = self._integers = 0

    def count(self, data: memoryview, descriptor: Any) -> None:
        """Triton's messages do not hold themselves, so the depth is that of the schema."""
        known = descriptor.fields_by_number
        for number, payload, _, _ in _fields(data):
            self._fields += 1
            if self._fields > self._max_fields:
                raise TooLarge(
                    f"the message has more than {self._max_fields} fields and strings "
                    "(limits.max_json_values); send tensors in raw_input_contents"
                )
            if not self._fields % MANY:
                require_thread()
                stop_if_abandoned()
            if not payload or not (field := known.get(number)):
                continue
            if field.message_type:
                self.count(payload, field.message_type)
            elif field.type in _INTEGERS:
                self._count_integers(payload)

    def _count_integers(self, packed: memoryview) -> None:
        short = len(packed) < 64  # such as a shape: its bytes are a close enough bound
        self._integers += (
            len(packed) if short else int(np.count_nonzero(np.frombuffer(packed, np.int8) >= 0))
        )
        if self._integers > MAX_TYPED_INTEGERS + MANY:
            raise TooLarge(
                f"the message has more than {MAX_TYPED_INTEGERS} integers in typed contents; "
                "send tensors in raw_input_contents"
            )


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview | None, int, int]]:
    """Each field's number, its bytes if it is length-delimited, and where it begins and ends."""
    end = 0
    while end < len(data):
        begin, payload = end, None
        tag, end = _varint(data, begin)
        kind = tag & 7
        if kind == _DELIMITED:
            size, start = _varint(data, end)
            end = start + size
            payload = data[start:end]
        elif kind == _VARINT:
            _, end = _varint(data, end)
        elif kind in (_FIXED32, _FIXED64):
            end += 4 if kind == _FIXED32 else 8
        else:
            raise DecodeError
        if end > len(data):
            raise DecodeError
        yield tag >> 3, payload, begin, end


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while at < len(data) and shift < 70:
        byte = data[at]
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
        if byte < 0x80:
            return value, at
    raise DecodeError
