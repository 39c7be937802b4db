"""Checks on tensors whose sender states their datatype and shape, as in KServe's protocol."""

from typing import Any

import numpy as np

from gateway.errors import InvalidRequest
from gateway.tensors.model import TensorSpec, check_empty_shape, fits, wrong_shape
from gateway.tensors.tensor import (
    BYTES,
    MAX_RANK,
    Buffer,
    Parameters,
    Shape,
    Tensor,
    byte_size,
    is_shape,
)
from gateway.tensors.values import show

_MOST_CLASSES = 2**31 - 1  # that Triton's gRPC port takes; no output that it can send has more


def declared_shape(spec: TensorSpec, datatype: Any, given: Any) -> Shape:
    if datatype != spec.datatype:
        raise InvalidRequest(
            f'{spec.label}: "datatype" is {show(datatype)}, but the model takes {spec.datatype}'
        )
    if type(given) is not list or not is_shape(given):
        raise InvalidRequest(
            f'{spec.label}: "shape" must be a list of up to {MAX_RANK} whole numbers from 0'
        )
    shape = tuple(given)
    if not fits(shape, spec.shape):
        raise wrong_shape(spec, shape)
    check_empty_shape(spec, shape)
    return shape


def from_binary(chunks: list[Buffer], spec: TensorSpec, shape: Shape) -> Tensor:
    tensor = Tensor(spec.name, spec.datatype, shape, chunks)
    try:
        needed = byte_size(spec.datatype, shape, tensor.data() if spec.datatype == BYTES else b"")
    except ValueError as error:
        raise InvalidRequest(
            f"{spec.label}: {error} of {tensor.count}; each BYTES element is a 4-byte "
            "little-endian length and then that many bytes"
        ) from None
    if needed != tensor.size and not (spec.padded and needed < tensor.size):
        raise InvalidRequest(
            f"{spec.label}: {spec.datatype} {list(shape)} takes {needed} bytes, "
            f"but {tensor.size} were sent"
        )
    if spec.datatype == "BOOL" and tensor.array().view(np.uint8).max(initial=0) > 1:
        raise InvalidRequest(f"{spec.label}: each BOOL byte must be 0 or 1")
    return tensor


def classification(classes: Any) -> Parameters:
    """The parameters of an output for which the caller wants this many classes, or 0 for none."""
    if type(classes) is not int or classes < 0:
        raise InvalidRequest(f'"classification" must be a count, not {show(classes)}')
    return {"classification": min(classes, _MOST_CLASSES)} if classes else {}
