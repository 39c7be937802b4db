"""The inputs that the gateway makes up for probes. They never hold a caller's values."""

import base64
import io
import json
import math
import os
import secrets
import wave
from pathlib import Path
from typing import Any

import numpy as np

from gateway.config.settings import MIB
from gateway.errors import InvalidRequest
from gateway.health.probes import SUPPLIED, split_sample
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import (
    BYTES,
    DTYPES,
    FLOATS,
    PROBE_ID,
    Buffer,
    Request,
    Shape,
    Tensor,
    pack_elements,
    raw,
)
from gateway.text.engines import ONE_TOKEN

MAX_VALUES = 32 * MIB
_RANDOM_BITS = 20  # enough that a response cache is unlikely to have seen the input

# The inputs that tell a text generator how much to write. A probe asks for one token.
_ONE_TOKEN = ONE_TOKEN | {"max_new_tokens": 1, "max_output_len": 1, "request_output_len": 1}
# On a GPU, an integer that is out of range breaks CUDA for the whole process. These are valid.
_KNOWN_INTEGERS = {
    **dict.fromkeys(("input_ids", "token_type_ids", "segment_ids"), 0),
    **dict.fromkeys(("attention_mask", "input_mask"), 1),
}


def _silence() -> bytes:
    """A quarter of a second, at the rate that speech models take."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))
    return file.getvalue()


# The pictures are grey, 32 by 32, with three channels.
FILES = {
    "jpeg": base64.b64decode(
        "/9j/4AAQSkZJRgABAQAAAQABAAD/2wBDAFA3PEY8MlBGQUZaVVBfeMiCeG5uePWvuZHI//////////////////////"
        "//////////////////////////////2wBDAVVaWnhpeOuCguv/////////////////////////////////////////"
        "////////////////////////////////wAARCAAgACADASIAAhEBAxEB/8QAFAABAAAAAAAAAAAAAAAAAAAAAP/EAB"
        "QQAQAAAAAAAAAAAAAAAAAAAAD/xAAUAQEAAAAAAAAAAAAAAAAAAAAA/8QAFBEBAAAAAAAAAAAAAAAAAAAAAP/aAAwD"
        "AQACEQMRAD8AAAAAAAAA/9k="
    ),
    "png": base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAACAAAAAgCAIAAAD8GO2jAAAAKElEQVR42u3NQQEAAAQEMCS/6Erw2wqsk9SnqWcCgU"
        "AgEAgEAoHgygK+PQHAs0oJIwAAAABJRU5ErkJggg=="
    ),
    "wav": _silence(),
}


def kinds_for(model: Model) -> list[str]:
    """The kinds of values to try, in order."""
    kinds = ["warmup"] * bool(model.warmup) + ["zeros"] + ["ones"] * bool(model.inputs)
    is_onnx = model.backend == "onnxruntime"  # whose strings hold only text
    specs = [spec for spec in model.usual_inputs if not (is_onnx and spec.datatype == BYTES)]
    kinds += list(FILES) * any(map(_may_take_a_file, specs))
    return [
        kind
        for kind in kinds
        if not any(_is_unknown_integer(model, spec, kind) for spec, _ in _inputs(model, kind, ""))
    ]


def _is_unknown_integer(model: Model, spec: TensorSpec, kind: str) -> bool:
    """Whether a probe of this kind would have to invent it, on a GPU."""
    if not model.may_use_gpu or "INT" not in spec.datatype or _asks_for_one_token(spec):
        return False
    warmup = model.warmup.get(spec.name) if kind == "warmup" else None
    return spec.name.lower() not in _KNOWN_INTEGERS and not (warmup and not warmup.random)


def needs_random_integers(model: Model, sample: str) -> bool:
    """Whether only its integers can be varied, to keep a response cache from answering."""
    if not model.cached or sample == SUPPLIED:
        return False
    kind, shapes = split_sample(sample)
    specs = [spec for spec, _ in _inputs(model, kind, shapes) if not _asks_for_one_token(spec)]
    if kind in FILES or any(spec.datatype in (*FLOATS, BYTES) for spec in specs):
        return False
    return bool(specs)


def generated_request(
    model: Model,
    sample: str,
    repository: str | None = None,
    random_integers: bool = False,
    one_token: bool = True,
) -> Request:
    """One item. `repository` is where the warm-up sample's files may be read."""
    kind, shapes = split_sample(sample)
    inputs, tensors = _inputs(model, kind, shapes, one_token), []
    if random_integers:
        inputs = _with_room_for_random_bits(inputs)
    integers = sum(math.prod(dims) for spec, dims in inputs if not _asks_for_one_token(spec))
    # The numbers are as small as they can be, because an integer is often an index.
    below = 2 ** math.ceil(_RANDOM_BITS / max(integers, 1)) if random_integers else 0
    for spec, dims in inputs:
        if math.prod(dims) > MAX_VALUES:
            raise InvalidRequest(f"{spec.label} is too large to generate")
        data = _warmup_file(model, spec, repository) if kind == "warmup" and not shapes else None
        if data is None and one_token and _asks_for_one_token(spec):
            data = _one_token(spec, math.prod(dims))
        elif data is None:
            # A warm-up file that cannot be read leaves its integers to be invented, too.
            entry = None if shapes else model.warmup.get(spec.name)
            if _is_unknown_integer(model, spec, kind if entry and not entry.file else ""):
                raise InvalidRequest(f"{spec.label} is an integer, and none is invented for a GPU")
            dims, data = _fill(model, spec, dims, kind, below)
        tensors.append(Tensor(spec.name, spec.datatype, (1,) * spec.batched + dims, [data]))
    return Request(tensors, parameters=sequence_of_one(model), id=PROBE_ID)


def _inputs(
    model: Model, kind: str, shapes: str, one_token: bool = True
) -> list[tuple[TensorSpec, Shape]]:
    """The inputs to send, each with its dims."""
    dims = {spec.name: tuple(map(abs, spec.dims)) for spec in model.usual_inputs}
    if shapes:
        dims = {name: tuple(shape) for name, shape in json.loads(shapes).items()}
    elif kind == "warmup":
        required = {name: dims[name] for name in dims if not model.inputs[name].optional}
        dims = required | {name: entry.dims for name, entry in model.warmup.items()}
    for spec in filter(_asks_for_one_token, model.inputs.values() if one_token else ()):
        dims.setdefault(spec.name, tuple(map(abs, spec.dims)))
    return [(spec, dims[name]) for name, spec in model.inputs.items() if name in dims]


def _with_room_for_random_bits(
    inputs: list[tuple[TensorSpec, Shape]],
) -> list[tuple[TensorSpec, Shape]]:
    """Lengthens a variable last axis, so that zeros and ones are enough."""
    return [
        (spec, (*dims[:-1], max(dims[-1], _RANDOM_BITS)) if spec.dims[-1:] == (-1,) else dims)
        for spec, dims in inputs
    ]


def _warmup_file(model: Model, spec: TensorSpec, repository: str | None) -> Buffer | None:
    entry = model.warmup.get(spec.name)
    if not (repository and entry):
        return None
    file = Path(repository, model.name, "warmup", entry.file)
    return file.read_bytes() if os.path.isfile(file) and os.access(file, os.R_OK) else None


def _fill(
    model: Model, spec: TensorSpec, dims: Shape, kind: str, random_below: int
) -> tuple[Shape, Buffer]:
    count, rng = math.prod(dims), np.random.default_rng()
    warmup = model.warmup.get(spec.name) if kind == "warmup" else None
    # A cached model's input varies, or the response cache would answer while the model hangs.
    vary = model.cached or bool(warmup and warmup.random)
    number = int(kind not in ("zeros", "warmup"))
    if kind in FILES and _may_take_a_file(spec):
        file = FILES[kind] + secrets.token_bytes(4 * vary)  # readers ignore what follows the end
        return (
            ((len(file),), file)
            if spec.datatype != BYTES
            else (dims, pack_elements([file] * count))
        )
    if spec.datatype == BYTES:
        return dims, pack_elements([b"%d" % (secrets.randbelow(10**9) if vary else number)] * count)
    dtype = DTYPES[spec.datatype]
    if spec.datatype in FLOATS and vary:
        return dims, raw((number + rng.random(count)).astype(dtype))
    if model.may_use_gpu and not warmup:
        number = _KNOWN_INTEGERS.get(spec.name.lower(), number)
    if random_below:
        largest = 1 if spec.datatype == "BOOL" else int(np.iinfo(dtype).max)
        return dims, raw(rng.integers(min(random_below, largest + 1), size=count).astype(dtype))
    return dims, raw(np.full(count, number, dtype))


def _one_token(spec: TensorSpec, count: int) -> Buffer:
    if spec.datatype == BYTES:
        return pack_elements([str(_ONE_TOKEN[spec.name.lower()]).encode()] * count)
    return raw(np.ones(count, DTYPES[spec.datatype]))


def _may_take_a_file(spec: TensorSpec) -> bool:
    is_bytes = spec.datatype == BYTES or (spec.datatype, spec.dims) == ("UINT8", (-1,))
    return is_bytes and not _asks_for_one_token(spec)


def _asks_for_one_token(spec: TensorSpec) -> bool:
    return isinstance(_ONE_TOKEN.get(spec.name.lower()), str if spec.datatype == BYTES else int)


def sequence_of_one(model: Model) -> dict[str, Any]:
    if not model.sequence_slots:
        return {}
    # The id is far above those that callers count up to, and fits a 32-bit control input.
    number = 2**30 + secrets.randbelow(2**30)
    sequence = f"probe-{number}" if model.string_sequence_ids else number
    return {"sequence_id": sequence, "sequence_start": True, "sequence_end": True}
