"""A tensor's JSON as a JSON Schema: the rules of tensors/values.py and tensors/named_inputs.py."""

from collections.abc import Iterable

from gateway.frontends.http.openapi import TEXT, Schema, list_of, object_of, ref
from gateway.tensors.files import takes_file
from gateway.tensors.model import TensorSpec
from gateway.tensors.tensor import BYTES, FLOATS, Shape
from gateway.tensors.values import INTEGER_RANGES, OVERFLOW

# Named, or a generator would make up class names from the tensors' names.
SCHEMAS: dict[str, Schema] = {
    "NotFinite": {"type": "string", "enum": ["NaN", "Infinity", "-Infinity"]},
    "Base64": object_of(["b64"], b64={**TEXT, "contentEncoding": "base64"}),
    "JsonObject": {
        "type": "object",
        "description": "The model gets it as JSON text.",
        "not": {"required": ["b64"], "maxProperties": 1},
    },
}


def any_of(choices: Iterable[Schema]) -> Schema:
    distinct: list[Schema] = []
    for choice in choices:
        distinct += [each for each in choice.get("anyOf", [choice]) if each not in distinct]
    return {"anyOf": distinct} if len(distinct) > 1 else distinct[0]


def one_item(spec: TensorSpec) -> Schema:
    """An input without the batch axis."""
    values = _input_values(spec.datatype)
    forms = values[:1] if all(length in (1, -1) for length in spec.dims) else []
    if not _is_column(spec):
        forms += [_nested(value, spec.dims) for value in values]
        forms += [ref("Base64")] * takes_file(spec)
    return _labelled(any_of(forms), spec.datatype, spec.dims)


def batch(spec: TensorSpec, most: int | None) -> Schema:
    if not spec.batched:
        return one_item(spec)
    rows = {"minItems": 1} | ({"maxItems": most} if most else {})
    items = [(), spec.dims] if _is_column(spec) else [spec.dims]
    values = _input_values(spec.datatype)
    forms = [list_of(_nested(value, dims)) | rows for dims in items for value in values]
    forms += [ref("Base64")] * (_is_column(spec) and takes_file(spec))
    return _labelled(any_of(forms), spec.datatype, spec.shape)


def output(specs: list[TensorSpec]) -> Schema:
    """One output, as each of an alias's targets declares it."""
    # The fewest axes come first: a generated client would take a string for a list of letters.
    forms = [(s.datatype, shape) for s in specs for shape in (s.dims, s.shape)]
    forms.sort(key=lambda form: len(form[1]))
    schema = any_of(_nested(_value(datatype), shape) for datatype, shape in forms)
    return _labelled(schema, specs[0].datatype, specs[0].shape)


def _is_column(spec: TensorSpec) -> bool:
    """Whether a flat list is a batch of single values."""
    return spec.batched and spec.dims == (1,)


def _labelled(schema: Schema, datatype: str, shape: Shape) -> Schema:
    return {**schema, "description": f"{datatype} {list(shape)}"}


def _nested(schema: Schema, shape: Shape) -> Schema:
    for length in reversed(shape):
        schema = list_of(schema) | ({"minItems": length, "maxItems": length} if length >= 0 else {})
    return schema


def _input_values(datatype: str) -> list[Schema]:
    """All values, and then subsets, since to a type checker a list[A] is no list[A | B]."""
    objects, usual = [ref("JsonObject")] * (datatype == BYTES), _usual_value(datatype)
    whole = {key: value for key, value in usual.items() if key != "format"} | {"type": "integer"}
    return [any_of([_value(datatype), *objects]), usual, *[whole] * (datatype in FLOATS)]


def _value(datatype: str) -> Schema:
    others = [ref("Base64")] * (datatype == BYTES) + [ref("NotFinite")] * (datatype in FLOATS)
    return any_of([_usual_value(datatype), *others])


def _usual_value(datatype: str) -> Schema:
    if datatype in INTEGER_RANGES:
        low, high = INTEGER_RANGES[datatype]
        width = "int32" if high < 2**31 else "int64" if high < 2**63 else "uint64"
        return {"type": "integer", "format": width, "minimum": low, "maximum": high}
    if datatype == "FP64":
        return {"type": "number", "format": "double"}
    if datatype in FLOATS:
        bounds = {"exclusiveMinimum": -OVERFLOW[datatype], "exclusiveMaximum": OVERFLOW[datatype]}
        return {"type": "number", "format": "float", **bounds}
    return {"type": "boolean"} if datatype == "BOOL" else TEXT
