"""The format of POST /infer, in which the model supplies datatypes and shapes."""

from collections.abc import Mapping
from typing import Any

import orjson

from gateway.errors import InvalidRequest, quoted
from gateway.pipeline.codec import Codec, Encoded
from gateway.tensors import fields
from gateway.tensors.batches import has_batch_axis
from gateway.tensors.files import Upload
from gateway.tensors.json_reply import parameters_json, tensor_json
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.named_inputs import decode_inputs, form_json
from gateway.tensors.tensor import Parameters, Reply, Request

FIELDS = ("model", "inputs", "version", "outputs", "parameters", "timeout_ms", "id")


class InferCodec(Codec):
    def __init__(self, body: Any, query: Mapping[str, str], size: int, max_values: int) -> None:
        body = fields.read_object(body, "the body", FIELDS)
        named = body.get("model")
        self.model = _agreed("model", "" if named is None else _name(named), query)
        if not self.model:
            raise InvalidRequest('name the model: add "model" to the body, or ?model= to the URL')
        self.version = _agreed("version", fields.read_version(body.get("version")), query)
        if body.get("timeout_ms") is not None:
            self.timeout = fields.read_timeout(body["timeout_ms"], '"timeout_ms"')
        self.decode_work = size
        self._max_values = max_values
        self._id = fields.read_id(body.get("id"))
        given = body.get("inputs")
        if type(given) is list:
            raise InvalidRequest(
                '"inputs" must be a JSON object, such as {"NAME": [1, 2]}; a KServe v2 request '
                f"goes to /v2/models/{quoted(self.model)[1:-1]}/infer"
            )
        self._inputs = fields.read_object({} if given is None else given, '"inputs"')
        self._outputs: dict[str, Parameters] = {}
        for name in fields.read_list(body.get("outputs"), '"outputs"'):
            self._outputs[fields.read_text(name, 'a name in "outputs"')] = {}
        self._parameters = fields.read_parameters(body.get("parameters"))
        self.read_sequence(self._parameters)
        self._specs: dict[str, TensorSpec] = {}

    def decode(self, model: Model, request_id: str) -> Request:
        self._id = request_id if self._id is None else self._id
        model.check_outputs(self._outputs)
        tensors, self.one_item = decode_inputs(self._inputs, model, self._max_values)
        rows, self._specs = model.check_inputs(tensors), model.outputs
        self._inputs = {}  # frees the body while the request waits its turn
        return Request(tensors, self._outputs, self._parameters, self._id, rows)

    def encode(self, reply: Reply) -> Encoded:
        outputs = {}
        for tensor in reply.outputs:
            spec = self._specs.get(tensor.name)
            one_row = self.one_item and tensor.shape[:1] == (1,)
            drop_axis = one_row and has_batch_axis(tensor, spec)
            outputs[tensor.name] = tensor_json(tensor, tensor.shape[drop_axis:])
        body = {"id": self._id, "model": self.model, "version": reply.version, "outputs": outputs}
        parameters = reply.parameters
        if parameters and not parameters.get("sequence_id"):
            # An ensemble returns sequence_* parameters even for a request that is in no sequence.
            parameters = {k: v for k, v in parameters.items() if not k.startswith("sequence_")}
        if parameters:
            body["parameters"] = parameters_json(parameters)
        return Encoded([orjson.dumps(body)])


def form_body(parts: dict[str, Upload], max_values: int) -> dict[str, Any]:
    """A form's text parts may set the fields of a JSON body; all other parts are inputs."""
    body: dict[str, Any] = {"inputs": {}}
    for name, part in parts.items():
        if part.is_file or name not in FIELDS or name == "inputs":
            body["inputs"][name] = part
        elif name in ("outputs", "parameters"):
            body[name] = form_json(part, f'"{name}"', max_values)
        else:
            body[name] = part.data.decode(errors="surrogateescape")
    return body


def file_body(data: bytes) -> dict[str, Any]:
    return {"inputs": {"": Upload(data)}}


def _name(value: Any) -> str:
    return fields.read_text(value, '"model"').strip()


def _agreed(field: str, in_body: str, query: Mapping[str, str]) -> str:
    in_query = query.get(field, "")
    if in_body and in_query and in_body != in_query:
        raise InvalidRequest(
            f'"{field}" is {quoted(in_body)} in the body but {quoted(in_query)} in the URL; '
            "keep one"
        )
    return in_body or in_query
