"""Requests and replies to and from Triton's protobuf messages."""

import math
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from tritonclient.grpc import service_pb2

from gateway.errors import ModelError
from gateway.tensors.json_reply import scalar_json
from gateway.tensors.model import Model
from gateway.tensors.tensor import (
    BYTES,
    DTYPES,
    Buffer,
    Parameters,
    Reply,
    Request,
    Tensor,
    byte_size,
)
from gateway.triton.shm.layout import Layout
from gateway.triton.shm.pool import Slot

_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}
_INLINE = Layout()
# An older Triton does not know these, and would refuse a config that has them even as 0.
_NEWER_FIELDS = {"inference.ModelEnsembling.max_inflight_requests"}


def to_message(
    request: Request, model: Model, version: str, layout: Layout = _INLINE, slot: Slot | None = None
) -> Any:
    message = service_pb2.ModelInferRequest(
        model_name=model.name, model_version=version, id=request.id
    )
    for key, value in request.parameters.items():
        set_parameter(message.parameters, key, value)
    for tensor in request.inputs:
        entry = message.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        if slot and tensor.name in layout.inputs:
            _set_shm_parameters(entry.parameters, slot, *layout.inputs[tensor.name])
        else:
            message.raw_input_contents.append(b"".join(tensor.chunks))
    # Triton returns only the outputs that are named. An output in shared memory must be named, so
    # then all the others must be too.
    for name in request.outputs or (model.outputs if layout.outputs else ()):
        entry = message.outputs.add(name=name)
        for key, value in request.outputs.get(name, {}).items():
            set_parameter(entry.parameters, key, value)
        if slot and name in layout.outputs:
            _set_shm_parameters(entry.parameters, slot, *layout.outputs[name])
    return message


def set_parameter(parameters: Any, key: str, value: bool | int | float | str) -> None:
    field = _PARAMETER_FIELDS[type(value)]
    if type(value) is int and value >= 2**63:
        if key == "sequence_id":
            value -= 2**64  # Triton reads it as signed, and casts it back
        else:
            field = "uint64_param"
    setattr(parameters[key], field, value)


def _set_shm_parameters(parameters: Any, slot: Slot, offset: int, size: int) -> None:
    parameters["shared_memory_region"].string_param = slot.region.name
    parameters["shared_memory_offset"].int64_param = slot.offset + offset
    parameters["shared_memory_byte_size"].int64_param = size


def shared_strings(message: Any, layout: Layout) -> int:
    """How many BYTES elements `from_message` must step through to find the outputs' sizes."""
    shared = [entry for entry in message.outputs[:] if entry.name in layout.outputs]
    return sum([math.prod(entry.shape[:]) for entry in shared if entry.datatype == BYTES])


def from_message(message: Any, layout: Layout = _INLINE, slot: Slot | None = None) -> Reply:
    """Shared outputs are copied out, so that the slot is free however slowly the caller reads."""
    outputs = []
    # `[:]` makes a plain list. Iterating over protobuf's own ends with a slow IndexError.
    for index, entry in enumerate(message.outputs[:]):
        name, datatype, shape = entry.name, entry.datatype, tuple(entry.shape[:])
        try:
            data: Buffer = message.raw_output_contents[index]
            if slot and name in layout.outputs and not data:
                offset, room = layout.outputs[name]
                offset += slot.offset
                size = byte_size(datatype, shape, slot.region.view[offset : offset + room])
                data = slot.region.copy(offset, min(size, room))
            if datatype != BYTES and (
                datatype not in DTYPES or byte_size(datatype, shape, data) != len(data)
            ):
                raise ValueError(f"it has {len(data)} bytes")
        except (ValueError, IndexError) as error:
            raise ModelError(
                f'the model\'s output "{name}" is not {datatype} {list(shape)}: {error}'
            ) from None
        outputs.append(Tensor(name, datatype, shape, [data]))
    parameters = _plain(message.parameters) if message.parameters else {}
    return Reply(message.model_version, outputs, parameters, slot is not None)


def _plain(parameters: Any) -> Parameters:
    return {
        key: getattr(value, field)
        for key, value in parameters.items()
        if (field := value.WhichOneof("parameter_choice")) and not key.startswith("triton_")
    }


def as_json(message: Any) -> dict[str, Any]:
    """As Triton's HTTP port writes it: unlike MessageToDict, 64-bit integers stay numbers."""
    document: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if not value and field.full_name in _NEWER_FIELDS:
            continue
        if field.message_type and field.message_type.GetOptions().map_entry:
            kind = field.message_type.fields_by_name["value"]
            document[field.name] = {str(key): _json_value(kind, value[key]) for key in value}
        elif field.is_repeated:
            document[field.name] = [_json_value(field, item) for item in value]
        else:
            document[field.name] = _json_value(field, value)
    return document


def _json_value(field: FieldDescriptor, value: Any) -> Any:
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name if known else value
    if field.type == field.TYPE_FLOAT:
        value = float(str(np.float32(value)))  # 0.1, not 0.10000000149011612
    return as_json(value) if field.message_type else scalar_json(value)
