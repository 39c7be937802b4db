"""The format of POST /infer, in which the model supplies datatypes and shapes."""

from collections.abc import Mapping
from typing import Any

import orjson

from gateway.errors import InvalidRequest, quoted
from gateway.pipeline.codec import Codec, Encoded
from gateway.tensors import fields, json_body, values
from gateway.tensors.array_text import decode_value
from gateway.tensors.files import Upload, decode_file, takes_file
from gateway.tensors.json_reply import parameters_json, tensor_json
from gateway.tensors.model import Model, TensorSpec, fits, wrong_shape
from gateway.tensors.tensor import BYTES, Buffer, Reply, Request, Shape, Tensor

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
        names = fields.read_list(body.get("outputs"), '"outputs"')
        self._outputs = [fields.read_text(name, 'a name in "outputs"') for name in names]
        self._parameters = fields.read_parameters(body.get("parameters"))
        self._single = False

    def decode(self, model: Model, request_id: str) -> Request:
        self._id = request_id if self._id is None else self._id
        model.check_outputs(self._outputs)
        tensors, singles = [], {}
        for name, value in self._inputs.items():
            spec = _only_input(model) if name == "" else model.input(name)
            shape, chunks = self._decode_input(value, spec)
            shape, single = _place(shape, spec)
            tensors.append(Tensor(spec.name, spec.datatype, shape, chunks))
            if spec.batched:
                singles[single] = spec.label
        if len(singles) > 1:
            raise InvalidRequest(
                f"{singles[True]} is one item, but {singles[False]} is a batch; "
                "give all inputs the batch axis, or none"
            )
        self._single = True in singles
        rows = model.check_inputs(tensors)
        outputs: dict[str, Any] = {name: {} for name in self._outputs}
        self._inputs = {}  # frees the body while the request waits its turn
        return Request(tensors, outputs, self._parameters, self._id, rows)

    def _decode_input(self, value: Any, spec: TensorSpec) -> tuple[Shape, list[Buffer]]:
        if type(value) is Upload:
            if value.is_file or spec.datatype == BYTES:
                return decode_file(value.data, spec)
            value = _form_json(value, spec.label, self._max_values)
        if type(value) is str and takes_file(spec):
            raise InvalidRequest(f'{spec.label} takes bytes, not text; write {{"b64": "..."}}')
        if type(value) is dict and takes_file(spec):
            try:
                data = values.element_bytes(value)
            except values.BadValue as bad:
                raise bad.located(spec.label, ()) from None
            return (len(data),), [data]
        return decode_value(value, spec.datatype, spec.label)

    def encode(self, reply: Reply) -> Encoded:
        outputs = {}
        for tensor in reply.outputs:
            drop_axis = self._single and tensor.shape[:1] == (1,)
            outputs[tensor.name] = tensor_json(tensor, tensor.shape[drop_axis:])
        body = {"id": self._id, "model": self.model, "version": reply.version, "outputs": outputs}
        # An ensemble reports its place in a sequence even when it is in none.
        in_sequence = bool(reply.parameters.get("sequence_id"))
        parameters = {
            key: value
            for key, value in reply.parameters.items()
            if in_sequence or not key.startswith("sequence_")
        }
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
            body[name] = _form_json(part, f'"{name}"', max_values)
        else:
            body[name] = part.data.decode(errors="surrogateescape")
    return body


def file_body(data: bytes) -> dict[str, Any]:
    return {"inputs": {"": Upload(data)}}


def _form_json(part: Upload, label: str, max_values: int) -> Any:
    try:
        return json_body.parse(b'{"value":%b}' % part.data, max_values)["value"]
    except InvalidRequest:
        raise InvalidRequest(
            f"{label}: a text part must hold JSON; to upload a file, write -F NAME=@file"
        ) from None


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


def _only_input(model: Model) -> TensorSpec:
    required = model.usual_inputs
    if len(required) != 1:
        raise InvalidRequest(
            f'model "{model.name}" takes {len(required)} inputs, so one file cannot be the whole '
            "body; send a part for each: -F NAME=@file"
        )
    return required[0]


def _place(given: Shape, spec: TensorSpec) -> tuple[Shape, bool]:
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
