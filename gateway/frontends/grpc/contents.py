"""Turns an input's typed contents, such as `fp32_contents`, into a tensor."""

import math
from typing import Any

import numpy as np

from gateway.errors import InvalidRequest
from gateway.tensors.model import TensorSpec
from gateway.tensors.offload import MANY, require_thread, stop_if_abandoned
from gateway.tensors.tensor import BYTES, DTYPES, Buffer, Shape, Tensor, pack_elements, raw

_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    BYTES: "bytes_contents",
}
_SLICE = 8 * MANY  # values that are converted at once, so that other threads get their turn


def from_contents(contents: Any, spec: TensorSpec, shape: Shape) -> Tensor:
    count, wanted = math.prod(shape), _FIELDS.get(spec.datatype)
    given = {field.name: values for field, values in contents.ListFields()}
    if count and not given:
        where = f"contents.{wanted} or in " if wanted else ""
        raise InvalidRequest(f"{spec.label} has no data; send it in {where}raw_input_contents")
    for name in given.keys() - {wanted}:
        raise InvalidRequest(
            f"{spec.label}: {spec.datatype} values go in {wanted or 'raw_input_contents'}, "
            f"not in {name}"
        )
    values = given.get(wanted, ())
    if len(values) != count:
        raise InvalidRequest(
            f"{spec.label}: the shape {list(shape)} needs {count} values, but {wanted} has "
            f"{len(values)}"
        )
    chunks: list[Buffer] = []
    if spec.datatype in ("BOOL", "FP32", "FP64") and count:
        # Serialized, these are the tensor's own bytes behind a short prefix.
        contents.DiscardUnknownFields()
        size = count * DTYPES[spec.datatype].itemsize
        chunks.append(memoryview(contents.SerializeToString())[-size:])
    else:
        if count > _SLICE:
            require_thread()
        for first in range(0, count, _SLICE):
            stop_if_abandoned()
            some = values[first : first + _SLICE]
            chunks.append(
                pack_elements(some) if spec.datatype == BYTES else _pack(some, spec, first)
            )
    return Tensor(spec.name, spec.datatype, shape, chunks)


def _pack(values: list[int], spec: TensorSpec, first: int) -> Buffer:
    """Triton would cut 300 down to the UINT8 44."""
    limits = np.iinfo(DTYPES[spec.datatype])
    for value in (min(values), max(values)):
        if not limits.min <= value <= limits.max:
            raise InvalidRequest(
                f"{spec.label}[{first + values.index(value)}]: {value} does not fit "
                f"{spec.datatype} ({limits.min} to {limits.max})"
            )
    return raw(np.array(values, DTYPES[spec.datatype]))
