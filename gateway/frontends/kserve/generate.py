"""Triton's generate extension: each key of the body is an input, or else a parameter."""

import math
from typing import Any

import orjson

from gateway.errors import InvalidRequest, quoted
from gateway.pipeline.codec import Codec, Encoded
from gateway.tensors import fields, json_body
from gateway.tensors.array_text import decode_value
from gateway.tensors.json_reply import parameters_json, tensor_json
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import Reply, Request, Tensor


class GenerateCodec(Codec):
    def __init__(self, model: str, version: str, body: bytes, max_values: int) -> None:
        self.model, self.version = model, version
        self.decode_work = len(body)
        given = fields.read_object(json_body.parse(body or b"{}", max_values), "the body")
        self._id = fields.read_id(given.get("id"))
        nested = fields.read_object(given.pop("parameters", None) or {}, '"parameters"')
        for key in sorted(given.keys() & nested.keys()):
            one, other = json_body.exact(given[key]), json_body.exact(nested[key])
            if type(one) is not type(other) or one != other:
                raise InvalidRequest(f'{quoted(key)} has another value in "parameters"; keep one')
        self._given = given | nested
        self.read_sequence(self._given)

    def decode(self, model: Model, request_id: str) -> Request:
        given = dict(self._given)
        tensors = [
            _tensor(given.pop(name), spec) for name, spec in model.inputs.items() if name in given
        ]
        rows = model.check_inputs(tensors)
        if given.get("id") is None:
            given.pop("id", None)
        given.pop("triton_enable_empty_final_response", None)  # only a gRPC stream heeds it
        self._given = {}  # frees the body while the request waits its turn
        return Request(tensors, {}, fields.read_parameters(given), self._id or request_id, rows)

    def encode(self, reply: Reply) -> Encoded:
        body: dict[str, Any] = {"id": self._id} if self._id else {}
        body |= {"model_name": self.model, "model_version": reply.version}
        body |= parameters_json(reply.parameters)
        for tensor in reply.outputs:
            body[tensor.name] = tensor_json(tensor, () if tensor.count == 1 else (tensor.count,))
        return Encoded([orjson.dumps(body)])


def _tensor(value: Any, spec: TensorSpec) -> Tensor:
    """Shapes a flat list as Triton does: the last variable axis grows to hold all the values."""
    found, chunks = decode_value(value, spec.datatype, spec.label)
    if math.prod(found[1:]) != 1:  # Triton counts only the outer list
        raise InvalidRequest(f"{spec.label}: generate takes a value or a flat list")
    count = math.prod(found)
    shape = [abs(length) for length in spec.shape]
    if variable := [axis for axis, length in enumerate(spec.shape) if length < 0]:
        shape[variable[-1]] = count // math.prod(shape)
    if math.prod(shape) != count:
        raise InvalidRequest(f"{spec.label}: {count} values cannot fill {list(spec.shape)}")
    return Tensor(spec.name, spec.datatype, tuple(shape), chunks)
