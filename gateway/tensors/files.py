"""How an uploaded file, plain or .npy, fills an input."""

import io
import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from gateway.errors import InvalidRequest, quoted
from gateway.tensors import values
from gateway.tensors.model import TensorSpec, check_empty_shape
from gateway.tensors.offload import require_thread, stop_if_abandoned
from gateway.tensors.tensor import (
    BYTES,
    DTYPES,
    FLOATS,
    Array,
    Buffer,
    Shape,
    is_shape,
    pack_elements,
    raw,
)

_NPY_MAGIC = b"\x93NUMPY"
_CAST_AT_ONCE = 65536


@dataclass(frozen=True, slots=True)
class Upload:
    data: bytes
    is_file: bool = True  # False for a text field of a form


def takes_file(spec: TensorSpec) -> bool:
    return spec.datatype == "UINT8" and len(spec.dims) == 1


def decode_file(data: bytes, spec: TensorSpec) -> tuple[Shape, list[Buffer]]:
    if data.startswith(_NPY_MAGIC):
        require_thread()
        array = _read_npy(data, spec)
        flat, chunks = array.ravel(), []
        # Cast in slices, because the range checks need many times the memory of the values.
        for start in range(0, len(flat) or 1, _CAST_AT_ONCE):
            stop_if_abandoned()
            try:
                chunks.append(_cast(flat[start : start + _CAST_AT_ONCE], spec))
            except values.BadValue as bad:
                raise bad.located(spec.label, array.shape, offset=start) from None
        return array.shape, chunks
    if spec.datatype == BYTES:
        return (), [len(data).to_bytes(4, "little"), data]
    if takes_file(spec):
        return (len(data),), [data]
    raise InvalidRequest(
        f"{spec.label} is {spec.datatype} {list(spec.shape)}, and a plain file fills only BYTES "
        "or UINT8 [-1]; send it as a .npy file or as JSON"
    )


def _read_npy(data: bytes, spec: TensorSpec) -> Array:
    """Avoids np.load, which allocates the declared shape before it reads any data."""
    file = io.BytesIO(data)
    try:
        npy: Any = np.lib.format
        old = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):
            shape, fortran, dtype = read(file)
    except Exception:  # numpy evaluates the header as Python, and lets any error through
        raise InvalidRequest(f"{spec.label}: the .npy header is broken; use np.save") from None
    if dtype.kind not in "biufSU" or not dtype.itemsize or dtype.char == "g":
        raise InvalidRequest(
            f"{spec.label}: the .npy file holds {quoted(str(dtype))}; "
            "save plain numbers or strings, as pickled objects are never read"
        )
    sent = len(data) - file.tell()
    if not is_shape(shape) or math.prod(shape) * dtype.itemsize != sent:
        raise InvalidRequest(
            f"{spec.label}: the .npy header declares the shape {quoted(str(shape))} of {dtype}, "
            f"which does not match the {sent} bytes after it; send the whole file"
        )
    check_empty_shape(spec, shape)
    flat = np.frombuffer(memoryview(data)[file.tell() :], dtype)
    return flat.reshape(shape, order="F" if fortran else "C")


def _cast(flat: Array, spec: TensorSpec) -> Buffer:
    kind, datatype = flat.dtype.kind, spec.datatype
    if kind not in {BYTES: "SU", "BOOL": "b"}.get(datatype, "iuf"):
        raise InvalidRequest(
            f"{spec.label} is {datatype}, but the .npy file holds {flat.dtype}; convert it first"
        )
    if datatype == BYTES:
        if kind == "U" and flat.view(f"{flat.dtype.byteorder}u4").max(initial=0) > 0x10FFFF:
            raise InvalidRequest(f"{spec.label}: the .npy file's text is not Unicode")
        return pack_elements(flat.tolist()) if kind == "S" else values.convert(flat.tolist(), BYTES)
    if datatype == "BOOL":
        return raw(flat.view(np.uint8) != 0)
    if flat.dtype == DTYPES[datatype]:
        return raw(flat)
    with np.errstate(all="ignore"):
        if datatype in FLOATS:
            result = flat.astype(np.float64).astype(DTYPES[datatype])
            bad = np.isinf(result) & np.isfinite(flat)
            problem = values.too_big("{}", datatype)
        else:
            low, high = values.INTEGER_RANGES[datatype]
            result = flat.astype(DTYPES[datatype])
            if kind == "f":
                wide = flat.astype(np.float64)
                bad = (wide != np.trunc(wide)) | (wide < float(low)) | (wide >= float(high + 1))
            else:
                bad = (result.astype(flat.dtype) != flat) | ((result < 0) != (flat < 0))
            problem = f"{{}} does not fit {datatype} (whole numbers from {low} to {high})"
    if bad.any():
        raise values.BadValue(int(bad.argmax()), problem.format(flat[bad.argmax()]))
    return raw(result)
