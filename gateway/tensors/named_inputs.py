"""Turns values and files, given by input name, into tensors. The model supplies the datatypes."""

from typing import Any

from gateway.errors import InvalidRequest
from gateway.tensors import json_body, values
from gateway.tensors.array_text import decode_value
from gateway.tensors.files import Upload, decode_file, takes_file
from gateway.tensors.model import Model, TensorSpec, fits, wrong_shape
from gateway.tensors.tensor import BYTES, Buffer, Shape, Tensor


def decode_inputs(
    inputs: dict[str, Any], model: Model, max_values: int
) -> tuple[list[Tensor], bool]:
    """The tensors, and whether they are one item that was given without the batch axis.

    The name "" stands for the model's only required input.
    """
    tensors, singles = [], {}
    for name, value in inputs.items():
        spec = _only_input(model) if name == "" else model.input(name)
        shape, chunks = _decode_input(value, spec, max_values)
        shape, single = _full_shape(shape, spec)
        tensors.append(Tensor(spec.name, spec.datatype, shape, chunks))
        if spec.batched:
            singles[single] = spec.label
    if len(singles) > 1:
        raise InvalidRequest(
            f"{singles[True]} is one item, but {singles[False]} is a batch; "
            "give all inputs the batch axis, or none"
        )
    return tensors, True in singles


def _decode_input(value: Any, spec: TensorSpec, max_values: int) -> tuple[Shape, list[Buffer]]:
    if type(value) is Upload:
        if value.is_file or spec.datatype == BYTES:
            return decode_file(value.data, spec)
        value = form_json(value, spec.label, max_values)
    if type(value) in (str, dict) and takes_file(spec):
        if not values.is_base64(value):
            given = "text" if type(value) is str else "this object"
            raise InvalidRequest(f'{spec.label} takes bytes, not {given}; write {{"b64": "..."}}')
        try:
            data = values.element_bytes(value)
        except values.BadValue as bad:
            raise bad.located(spec.label, ()) from None
        return (len(data),), [data]
    return decode_value(value, spec.datatype, spec.label)


def form_json(part: Upload, label: str, max_values: int) -> Any:
    try:
        return json_body.parse(b'{"value":%b}' % part.data, max_values)["value"]
    except InvalidRequest:
        raise InvalidRequest(
            f"{label}: a text part must hold JSON; to upload a file, write -F NAME=@file"
        ) from None


def _only_input(model: Model) -> TensorSpec:
    required = model.usual_inputs
    if len(required) != 1:
        raise InvalidRequest(
            f'model "{model.name}" takes {len(required)} inputs, so one file cannot be the whole '
            "body; send a part for each: -F NAME=@file"
        )
    return required[0]


def _full_shape(given: Shape, spec: TensorSpec) -> tuple[Shape, bool]:
    """The shape that Triton gets, and whether the batch axis was left out."""
    dims = spec.dims
    shape = given
    if not given and all(length in (1, -1) for length in dims):
        shape = (1,) * len(dims)
    elif spec.batched and dims == (1,) and len(given) == 1:
        shape = (*given, 1)
    elif given[-1:] == (0,) and len(given) < len(dims):
        # `[]` cannot show the lengths of the axes inside it.
        shape = (*given, *(max(length, 0) for length in dims[len(given) :]))
    if fits(shape, spec.shape):
        return shape, False
    if spec.batched and fits(shape, dims):
        return (1, *shape), True
    raise wrong_shape(spec, given, f" or, for one item, {list(dims)}" if spec.batched else "")
