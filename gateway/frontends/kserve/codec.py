"""KServe v2 inference requests and replies, with Triton's binary tensor extension."""

import math
from typing import Any

import orjson

from gateway.errors import InvalidRequest
from gateway.frontends.kserve import typos
from gateway.pipeline.codec import Codec, Encoded
from gateway.tensors import fields, json_body
from gateway.tensors.array_text import decode_value
from gateway.tensors.declared import classification, declared_shape, from_binary
from gateway.tensors.json_reply import json_size, parameters_json, tensor_json
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import (
    BYTES,
    DTYPES,
    Buffer,
    Parameters,
    Reply,
    Request,
    Shape,
    Tensor,
    cut,
)
from gateway.tensors.values import show

_OCTETS = (b"content-type", b"application/octet-stream")


class V2Codec(Codec):
    def __init__(
        self, model: str, version: str, chunks: list[Buffer], json_length: int | None, limit: int
    ) -> None:
        self.model, self.version = model, version
        size = sum(map(len, chunks))
        self._raw = json_length == 0
        if json_length is None:
            json_length = size
        elif json_length > size:
            raise InvalidRequest(
                f"Inference-Header-Content-Length is {json_length}, but the body has {size} bytes"
            )
        self._binary = cut(chunks, json_length, size)
        header = b"".join(cut(chunks, 0, json_length) if self._binary else chunks)
        body = {} if self._raw else json_body.parse(header, limit)
        has_config = "input" in fields.read_object(body, "the body")
        (typos.BODY_WITH_CONFIG if has_config else typos.BODY).check([body], "the body")
        if type(body.get("inputs")) is dict:
            raise InvalidRequest('"inputs" must be a list here; values by name go to POST /infer')
        self._id = fields.read_id(body.get("id"))
        self._parameters = fields.read_parameters(body.get("parameters"))
        self.read_sequence(self._parameters)
        self._binary_by_default = fields.pop_flag(self._parameters, "binary_data_output", self._raw)
        inputs = fields.read_list(body.get("inputs"), '"inputs"')
        self._inputs = typos.INPUT.check(inputs, "an input")
        self._outputs: dict[str, Parameters] = {}
        self._binary_outputs: dict[str, bool] = {}
        if outputs := fields.read_list(body.get("outputs"), '"outputs"'):
            self._add_outputs(typos.OUTPUT.check(outputs, "an output"))
        self.binary_reply = all(self._binary_outputs.values() or [self._binary_by_default])
        scans_binary = self._binary and any(
            e.get("datatype") in (BYTES, "BOOL") for e in self._inputs
        )
        self.decode_work = size if scans_binary else json_length

    def _add_outputs(self, entries: list[dict[str, Any]]) -> None:
        given = list(map(_tensor_parameters, entries))
        typos.OUTPUT_PARAMETERS.check(given, 'an output\'s "parameters"')
        for entry, parameters in zip(entries, given, strict=True):
            name = fields.read_text(entry.get("name"), 'an output\'s "name"')
            binary = fields.pop_flag(parameters, "binary_data", self._binary_by_default)
            wanted = classification(parameters.get("classification", 0))
            if name not in self._outputs:  # as in Triton, the first mention counts
                self._binary_outputs[name] = binary
                self._outputs[name] = wanted

    def decode(self, model: Model, request_id: str) -> Request:
        if self._outputs:
            model.check_outputs(self._outputs)
            model.check_classification(self._outputs)
        entries, binary = self._inputs, self._binary
        if self._raw:
            entries, binary = _describe_raw(model, binary)
        available = sum(map(len, binary))
        inputs: list[Tensor] = []
        offset = 0
        for entry in entries[: len(model.inputs) + 1]:  # any more would be unknown or repeated
            spec = model.input(fields.read_text(entry.get("name"), 'an input\'s "name"'))
            shape = declared_shape(spec, entry.get("datatype"), entry.get("shape"))
            size = _binary_size(entry, spec)
            if size is None:
                tensor = _from_json(entry["data"], spec, shape)
            elif offset + size > available:
                raise InvalidRequest(
                    f"{spec.label}: binary_data_size is {size}, but {available - offset} bytes are "
                    "left after the JSON; check it and Inference-Header-Content-Length"
                )
            else:
                tensor = from_binary(cut(binary, offset, offset + size), spec, shape)
                offset += size
            inputs.append(tensor)
        rows = model.check_inputs(inputs)
        if offset < available:
            raise InvalidRequest(
                f"{available - offset} bytes after the JSON belong to no input; "
                "check each binary_data_size"
            )
        self._inputs, self._binary = [], []  # frees the body while the request waits its turn
        return Request(inputs, self._outputs, self._parameters, self._id or request_id, rows)

    def encode_work(self, reply: Reply) -> int:
        work = 0
        for tensor in reply.outputs:
            if not self._binary_outputs.get(tensor.name, self._binary_by_default):
                work += json_size(tensor)
        return work

    def encode(self, reply: Reply) -> Encoded:
        body: dict[str, Any] = {"id": self._id} if self._id else {}
        body["model_name"], body["model_version"] = self.model, reply.version
        if reply.parameters:
            body["parameters"] = parameters_json(reply.parameters)
        outputs = body["outputs"] = []
        binary: list[Buffer] = []
        for tensor in reply.outputs:
            entry: dict[str, Any]
            entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
            if self._binary_outputs.get(tensor.name, self._binary_by_default):
                entry["parameters"] = {"binary_data_size": tensor.size}
                binary += tensor.chunks or [b""]  # an empty output makes the reply binary too
            else:
                entry["data"] = tensor_json(tensor, (tensor.count,))
            outputs.append(entry)
        header = orjson.dumps(body)
        if not binary:
            return Encoded([header])
        json_length = b"inference-header-content-length", b"%d" % len(header)
        return Encoded([header, *binary], [_OCTETS, json_length])


def _tensor_parameters(entry: dict[str, Any]) -> dict[str, Any]:
    """Triton reads a few of them, and passes none to the model. So the rest may hold anything."""
    parameters = entry.get("parameters")
    if type(parameters) is not dict:
        return {}
    if fields.SHARED_MEMORY in parameters:
        raise fields.shared_memory_is_forbidden()
    return parameters


def _binary_size(entry: dict[str, Any], spec: TensorSpec) -> int | None:
    parameters = _tensor_parameters(entry)
    size = parameters.get("binary_data_size")
    if size is None and "data" in entry:
        return None
    if size is None or entry.get("data") is not None:
        typos.INPUT_PARAMETERS.check([parameters], f'the "parameters" of {spec.label}')
        raise InvalidRequest(f'{spec.label} needs either "data" or the parameter binary_data_size')
    if type(size) is not int or size < 0:
        raise InvalidRequest(f"{spec.label}: binary_data_size must be a count, not {show(size)}")
    return size


def _from_json(data: Any, spec: TensorSpec, shape: Shape) -> Tensor:
    if data is None and 0 in shape:  # Go writes an empty slice as null
        data = []
    found, chunks = decode_value(data, spec.datatype, spec.label)
    tensor = Tensor(spec.name, spec.datatype, shape, chunks)
    if math.prod(found) != tensor.count:
        raise InvalidRequest(
            f'{spec.label}: the shape {list(shape)} needs {tensor.count} values, but "data" '
            f"has {math.prod(found)}"
        )
    if len(found) > 1 and 0 not in found and _long_axes(found) != _long_axes(shape):
        raise InvalidRequest(
            f'{spec.label}: "data" is nested as {list(found)}, but the shape is {list(shape)}; '
            "nest it the same way, or make it flat"
        )
    return tensor


def _long_axes(shape: Shape) -> list[int]:
    return [length for length in shape if length != 1]


def _describe_raw(model: Model, binary: list[Buffer]) -> tuple[list[dict[str, Any]], list[Buffer]]:
    """A raw binary request has no JSON: its whole body is the model's only input."""
    specs = list(model.inputs.values())
    if len(specs) != 1 or specs[0].dims.count(-1) > 1:
        raise InvalidRequest(
            "a raw binary request needs a model with one input and at most one variable axis; "
            "describe the inputs in JSON"
        )
    spec, size = specs[0], sum(map(len, binary))
    if spec.datatype == BYTES:
        # With room for several strings, the body could be one, or a list with lengths.
        if any(length != 1 for length in spec.dims):
            raise InvalidRequest(
                f"{spec.label}: a raw binary request is one string, so it needs dims of [1], not "
                f"{list(spec.dims)}; describe the input in JSON"
            )
        binary, free = [size.to_bytes(4, "little"), *binary], 1
    else:
        step = DTYPES[spec.datatype].itemsize * abs(math.prod(spec.dims))
        free, rest = divmod(size, step)
        if rest and -1 in spec.dims and not spec.padded:
            raise InvalidRequest(
                f"{spec.label}: {spec.datatype} {list(spec.dims)} takes a multiple of {step} "
                f"bytes, but {size} were sent"
            )
    entry = {
        "name": spec.name,
        "datatype": spec.datatype,
        "shape": [1] * spec.batched + [free if length < 0 else length for length in spec.dims],
        "parameters": {"binary_data_size": sum(map(len, binary))},
    }
    return [entry], binary
