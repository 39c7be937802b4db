"""Tensors as Triton lays them out, and the requests and replies that carry them."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gateway.tensors.offload import MANY, require_thread, stop_if_abandoned

Buffer = bytes | memoryview
Shape = tuple[int, ...]
Array = NDArray[Any]
Parameters = dict[str, bool | int | float | str]

BYTES = "BYTES"
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
FLOATS = frozenset({"FP16", "FP32", "FP64", "BF16"})
MAX_RANK = 32
PROBE_ID = "probe"  # of the gateway's own test requests, and of no caller's

_LENGTH = struct.Struct("<I")
_size = attrgetter("size")


@dataclass(slots=True)
class Tensor:
    """The bytes stay in the chunks they arrived in, until something needs them in one piece."""

    name: str
    datatype: str
    shape: Shape
    chunks: Sequence[Buffer]
    size: int = field(init=False)  # in bytes
    count: int = field(init=False)

    def __post_init__(self) -> None:
        self.size, self.count = sum(map(len, self.chunks)), math.prod(self.shape)

    def data(self) -> Buffer:
        if len(self.chunks) != 1:
            self.chunks = [b"".join(self.chunks)]
        return self.chunks[0]

    def array(self) -> Array:
        """The values, flat."""
        return np.frombuffer(self.data(), DTYPES[self.datatype])

    def elements(self) -> list[bytes]:
        """The values of a BYTES tensor, flat."""
        data = self.data()
        return [bytes(data[start:end]) for start, end in element_spans(data, self.count)]


@dataclass(slots=True)
class Request:
    inputs: list[Tensor]
    outputs: dict[str, Parameters] = field(default_factory=dict)  # empty means all outputs
    parameters: Parameters = field(default_factory=dict)
    id: str | None = None
    rows: int = 1  # the length of the batch axis
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = sum(map(_size, self.inputs))


@dataclass(slots=True)
class Reply:
    version: str
    outputs: list[Tensor]
    parameters: Parameters = field(default_factory=dict)
    shared_memory: bool = False
    final: bool = False  # a decoupled model has marked it as its last response

    @property
    def size(self) -> int:
        return sum(map(_size, self.outputs))


def is_shape(lengths: Sequence[object]) -> bool:
    if len(lengths) > MAX_RANK:
        return False
    for length in lengths:  # noqa: SIM110 (a generator is slower)
        if type(length) is not int or not 0 <= length < 2**63:
            return False
    return True


def raw(array: Array) -> memoryview:
    return array.ravel().view(np.uint8).data


def pack_elements(elements: Iterable[bytes]) -> bytes:
    return b"".join([_LENGTH.pack(len(element)) + element for element in elements])


def element_spans(data: Buffer, count: int) -> Iterator[tuple[int, int]]:
    """Where each BYTES element lies. Raises ValueError if `data` ends too soon."""
    if count > MANY:
        require_thread()
    end = 0
    for first in range(0, count, MANY):
        stop_if_abandoned()
        for index in range(first, min(first + MANY, count)):
            start = end + _LENGTH.size
            end = start + (_LENGTH.unpack_from(data, end)[0] if start <= len(data) else 0)
            if end > len(data):
                raise ValueError(f"the data ends inside element {index}")
            yield start, end


def byte_size(datatype: str, shape: Shape, data: Buffer) -> int:
    """How much of `data` a tensor of this type and shape takes."""
    if datatype != BYTES:
        return math.prod(shape) * DTYPES[datatype].itemsize
    return max((end for _, end in element_spans(data, math.prod(shape))), default=0)


def cut(chunks: Sequence[Buffer], start: int, end: int) -> list[Buffer]:
    """A range of the bytes in `chunks`, without a copy."""
    if start >= end:
        return []
    found: list[Buffer] = []
    for chunk in chunks:
        if end <= 0:
            break
        if start < len(chunk):
            found.append(memoryview(chunk)[max(start, 0) : end])
        start -= len(chunk)
        end -= len(chunk)
    return found
