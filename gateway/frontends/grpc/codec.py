"""Triton's ModelInferRequest and ModelInferResponse."""

from typing import Any

from tritonclient.grpc import service_pb2

from gateway.errors import InvalidRequest, TooLarge, quoted
from gateway.frontends.grpc import protobuf
from gateway.frontends.grpc.contents import from_contents
from gateway.pipeline.codec import Codec, Encoded
from gateway.tensors import fields
from gateway.tensors.declared import classification, declared_shape, from_binary
from gateway.tensors.model import Model
from gateway.tensors.tensor import BYTES, MAX_RANK, Buffer, Parameters, Reply, Request, Tensor
from gateway.triton.wire import set_parameter

FINAL = "triton_final_response"

_EMPTY_FINAL = "triton_enable_empty_final_response"
_RAW_OUTPUT = service_pb2.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_MAX_TENSORS = 16 * 1024  # inputs, and outputs


class GrpcCodec(Codec):
    binary_reply = True

    def __init__(self, data: bytes, max_fields: int, on_stream: bool = False) -> None:
        message, self._raw = protobuf.parse_inference(data, max_fields)
        self._on_stream = on_stream
        self.model = fields.read_text(message.model_name, "model_name")
        if not self.model:
            raise InvalidRequest("model_name is empty; name the model")
        self.version = fields.read_version(message.model_version or None)
        self.id = message.id and fields.read_text(message.id, "id")
        self.wants_empty_final = False
        self._parameters = self._read_parameters(message.parameters) if message.parameters else {}
        self.read_sequence(self._parameters)
        if max(len(message.inputs), len(message.outputs), len(self._raw)) > _MAX_TENSORS:
            raise TooLarge(f"the request names more than {_MAX_TENSORS} tensors; send fewer")
        self._inputs = message.inputs[:]
        self._outputs: dict[str, Parameters] = {}
        for entry in message.outputs[:]:  # as in Triton, the first mention counts
            self._outputs.setdefault(entry.name, _output_parameters(entry.parameters))
        if len(data) > protobuf.SMALL_MESSAGE and (
            not self._raw or any(entry.datatype in (BYTES, "BOOL") for entry in self._inputs)
        ):
            self.decode_work = len(data)
        self.decoupled = False
        self.ended = False  # a response that is marked as the last has been encoded
        self._version = ""  # that has answered

    def _read_parameters(self, given: Any) -> Parameters:
        if len(given) > fields.MAX_PARAMETERS:
            raise TooLarge(f"there are more than {fields.MAX_PARAMETERS} parameters; send fewer")
        values = {key: parameter_value(key, given[key]) for key in sorted(given)}
        self.wants_empty_final = fields.pop_flag(values, _EMPTY_FINAL)
        if type(sequence := values.get("sequence_id")) is int:
            values["sequence_id"] = sequence % 2**64  # Triton casts a negative one
        return fields.read_parameters(values)

    def decode(self, model: Model, request_id: str) -> Request:
        if self._outputs:
            model.check_outputs(self._outputs)
            model.check_classification(self._outputs)
        raw = self._raw
        if raw and len(raw) != len(self._inputs):
            self._refuse_raw_count()
        inputs: list[Tensor] = []
        # Any more would be unknown or repeated.
        for index, entry in enumerate(self._inputs[: len(model.inputs) + 1]):
            spec = model.input(entry.name)
            if fields.SHARED_MEMORY in entry.parameters:
                raise fields.shared_memory_is_forbidden()
            shape = declared_shape(spec, entry.datatype, entry.shape[: MAX_RANK + 1])
            if not raw:
                inputs.append(from_contents(entry.contents, spec, shape))
            elif entry.HasField("contents") and entry.contents.ListFields():
                raise InvalidRequest(
                    f"{spec.label} has contents, and the request has raw_input_contents; "
                    "send all inputs in one of the two ways"
                )
            else:
                inputs.append(from_binary([raw[index]], spec, shape))
        rows = model.check_inputs(inputs)
        self._inputs, self._raw = [], []  # frees the message while the request waits its turn
        self.decoupled, self._version = model.decoupled, model.version
        return Request(inputs, self._outputs, self._parameters, self.id or request_id, rows)

    def _refuse_raw_count(self) -> None:
        if any(fields.SHARED_MEMORY in entry.parameters for entry in self._inputs):
            raise fields.shared_memory_is_forbidden()
        raise InvalidRequest(
            f"there are {len(self._inputs)} inputs, but {len(self._raw)} entries in "
            "raw_input_contents; send one for each input, in the same order"
        )

    def encode_work(self, reply: Reply) -> int:
        return 0

    def encode(self, reply: Reply) -> Encoded:
        message = service_pb2.ModelInferResponse(
            model_name=self.model, model_version=reply.version, id=self.id
        )
        for key, value in reply.parameters.items():
            set_parameter(message.parameters, key, value)
        if self._on_stream:
            self.ended, self._version = reply.final or not self.decoupled, reply.version
            message.parameters[FINAL].bool_param = self.ended
        raw: list[Buffer] = []
        for tensor in reply.outputs:
            message.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
            raw.append(protobuf.field_prefix(_RAW_OUTPUT, tensor.size))
            raw += tensor.chunks
        return Encoded([message.SerializeToString(), *raw])

    def empty_final(self) -> Encoded:
        return self.encode(Reply(self._version, [], final=True))


def parameter_value(key: str, parameter: Any) -> Any:
    if not (field := parameter.WhichOneof("parameter_choice")):
        raise InvalidRequest(f"parameter {quoted(key)} has no value; set one, or leave it out")
    return getattr(parameter, field)


def _output_parameters(given: Any) -> Parameters:
    """Triton reads a few of them, and passes none to the model. So the rest may hold anything."""
    if not given:
        return {}
    if fields.SHARED_MEMORY in given:
        raise fields.shared_memory_is_forbidden()
    if "classification" not in given:
        return {}
    return classification(parameter_value("classification", given["classification"]))
