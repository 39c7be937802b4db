"""The request and the reply of POST /infer as JSON Schemas, for the models behind one name."""

from collections.abc import Iterable
from dataclasses import dataclass

from gateway.frontends.http.openapi import (
    MILLIS,
    PARAMETERS,
    TEXT,
    VALUE,
    Schema,
    list_of,
    map_of,
    object_of,
    ref,
)
from gateway.frontends.infer import tensor_schemas as tensors
from gateway.frontends.infer.codec import FIELDS
from gateway.frontends.infer.tensor_schemas import any_of
from gateway.tensors import fields
from gateway.tensors.files import takes_file
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import BYTES

FILE: Schema = {"type": "string", "format": "binary"}
VERSION: Schema = {"anyOf": [TEXT, {"type": "integer"}]}
_FLAG: Schema = {"type": "boolean"}
_MAX_SEQUENCE_ID = 128  # Triton's limit


@dataclass(frozen=True, slots=True)
class Target:
    """A model that a request may go to, as far as the caller may see it."""

    model: Model
    max_rows: int | None = None  # None if a batch of any size is split
    caller_may_split: bool = False


def exactly(text: str, as_default: bool = False) -> Schema:
    """No enum: generators name its members after its values, and fail on odd ones."""
    if '"' in text or "\\" in text:
        # openapi-python-client would escape it twice, and send that. This form it leaves alone.
        return {**TEXT, "allOf": [{"const": text}]}
    return {**TEXT, "const": text} | ({"default": text} if as_default else {})


def typed(name: str, targets: list[Target]) -> dict[str, Schema]:
    models = [target.model for target in targets]
    inputs = _inputs(targets)
    outputs = _by_name(spec for model in models for spec in model.outputs.values())
    names = list_of(any_of(map(exactly, outputs))) if outputs else list_of(TEXT) | {"maxItems": 0}
    required = ["inputs"] * all(map(_required_inputs, models))
    required += ["parameters"] * all(map(_needs_sequence, models))
    return {
        **tensors.SCHEMAS,
        **inputs,
        "Parameters": _parameters(models),
        "Request": _request(name, required, any_of(map(ref, inputs)), names),
        "Form": _form(models, required),
        # None is required: the request may name a few, and a model may leave any out.
        "Outputs": _object([], {key: tensors.output(specs) for key, specs in outputs.items()}),
        **_REPLIES,
    }


def untyped(name: str) -> dict[str, Schema]:
    """For a caller to whom Triton would not show the tensors."""
    return {
        "Inputs": map_of(VALUE),
        "Parameters": PARAMETERS,
        "Request": _request(name, [], ref("Inputs"), list_of(TEXT)),
        "Form": map_of(any_of([FILE, TEXT])),
        "Outputs": map_of(VALUE),
        **_REPLIES,
    }


def _object(required: list[str], properties: dict[str, Schema]) -> Schema:
    """A tensor may have the name of one of `object_of`'s own arguments."""
    return object_of(required) | {"properties": properties}


def _by_name(specs: Iterable[TensorSpec]) -> dict[str, list[TensorSpec]]:
    found: dict[str, list[TensorSpec]] = {}
    for spec in specs:
        found.setdefault(spec.name, []).append(spec)
    return found


def _required_inputs(model: Model) -> list[str]:
    return [spec.name for spec in model.inputs.values() if not spec.optional]


def _needs_sequence(model: Model) -> bool:
    return bool(model.sequence_slots) and not (model.iterative or model.stateless_outputs)


def _inputs(targets: list[Target]) -> dict[str, Schema]:
    """Inputs and Batch, and then Inputs2 and so on for each target that differs."""
    found: dict[str, Schema] = {}
    for number, target in enumerate(targets, 1):
        specs, required = target.model.inputs, _required_inputs(target.model)
        forms = {"Inputs": {key: tensors.one_item(spec) for key, spec in specs.items()}}
        if any(spec.batched for spec in specs.values()):
            forms["Batch"] = {key: tensors.batch(s, target.max_rows) for key, s in specs.items()}
        for title, properties in forms.items():
            if (schema := _object(required, properties)) not in found.values():
                found[f"{title}{number}" if title in found else title] = schema
    return found


def _parameters(models: list[Model]) -> Schema:
    schema = PARAMETERS | {"maxProperties": fields.MAX_PARAMETERS}
    if any(model.sequence_slots for model in models):
        needed = all(map(_needs_sequence, models))
        ids = [
            {"type": "integer", "format": "uint64", "minimum": int(needed), "maximum": 2**64 - 1}
        ]
        if not all(model.nested for model in models):
            ids.append({**TEXT, "minLength": int(needed), "maxLength": _MAX_SEQUENCE_ID})
        schema["required"] = ["sequence_id"] * needed
        schema["properties"] = {
            "sequence_id": any_of(ids) | {"description": "The same for each step of a sequence."},
            "sequence_start": _FLAG | {"description": "True on the first step."},
            "sequence_end": _FLAG | {"description": "True on the last step."},
        }
    return schema


def _request(name: str, required: list[str], inputs: Schema, outputs: Schema) -> Schema:
    properties = {
        "model": exactly(name),
        "inputs": inputs,
        "version": VERSION,
        "outputs": outputs,
        "parameters": ref("Parameters"),
        "timeout_ms": MILLIS,
        "id": TEXT | {"maxLength": fields.MAX_NAME},
    }
    for key in properties.keys() - required:
        properties[key] = any_of([properties[key], {"type": "null"}])
    return _object(required, properties)


def _form(models: list[Model], required: list[str]) -> Schema:
    inputs = _by_name(spec for model in models for spec in model.inputs.values())
    parts = {key: TEXT for key in FIELDS if key != "inputs"}
    parts |= {key: TEXT | {"description": "As JSON."} for key in ("outputs", "parameters")}
    for key, (spec, *_) in inputs.items():
        plain = spec.datatype == BYTES or takes_file(spec)
        text = "text" if spec.datatype == BYTES else "JSON text"
        about = f"A {'' if plain else '.npy '}file with a file name, or {text}."
        parts[key] = any_of([FILE, TEXT]) | {"description": about}
        if key in FIELDS and key != "inputs":
            parts[key]["description"] = "A file is the input, and text is the request's field."
    needed = [key for key in inputs if all(key in _required_inputs(each) for each in models)]
    return _object([*dict.fromkeys(needed + [k for k in required if k != "inputs"])], parts)


_REPLIES = {
    "ReplyParameters": PARAMETERS,
    "Reply": object_of(
        ["id", "model", "version", "outputs"],
        False,
        id=TEXT,
        model=TEXT,
        version=TEXT,
        outputs=ref("Outputs"),
        parameters=ref("ReplyParameters"),
    ),
}
