"""A captured request as an HTTP request, and its reply as tensors.

KServe's binary tensors carry every bit. Only /infer serves a decoupled model with whole tensors,
and its JSON carries every number.
"""

import json
import math
from typing import Any

import orjson

from gateway.batch import client
from gateway.batch.sender import Request as HttpRequest
from gateway.batch.target import Target, escaped
from gateway.errors import GatewayError
from gateway.replay.listing import without_padding
from gateway.tensors import json_body
from gateway.tensors.json_reply import tensor_json
from gateway.tensors.tensor import Request, Tensor, byte_size
from gateway.tensors.values import decode_nested

# Triton's own orders. Its queue must not put a replay before live callers, or time it out.
_LEFT_OUT = "priority", "timeout"


def http_request(target: Target, request: Request, splits: bool) -> HttpRequest:
    headers = "X-Replay: true\r\n" + "X-Split-Batch: true\r\n" * splits
    parameters = {key: value for key, value in request.parameters.items() if key not in _LEFT_OUT}
    body: dict[str, Any] = {"parameters": parameters}
    # A model may read the id. But a generator could take it for that of a request that still runs.
    if request.id and not (target.decoupled or "stop" in map(str.lower, target.inputs)):
        body["id"] = request.id
    if target.decoupled:
        body["outputs"] = list(request.outputs)
        inputs = {t.name: tensor_json(without_padding(t), t.shape) for t in request.inputs}
        text = b'%b,"inputs":%b}' % (json.dumps(body)[:-1].encode(), orjson.dumps(inputs))
        return HttpRequest(text, headers=headers)
    parameters["binary_data_output"] = True
    body["outputs"] = [{"name": name, "parameters": own} for name, own in request.outputs.items()]
    body["inputs"] = [
        {"name": t.name, "datatype": t.datatype, "shape": t.shape}
        | {"parameters": {"binary_data_size": t.size}}
        for t in request.inputs
    ]
    head = json.dumps(body).encode()  # orjson would write a parameter that is NaN as null
    return HttpRequest(
        b"".join([head, *(tensor.data() for tensor in request.inputs)]),
        content_type="application/octet-stream",
        path=f"{model_path(target.name, target.version)}/infer",
        headers=f"{headers}Inference-Header-Content-Length: {len(head)}\r\n",
    )


def model_path(name: str, version: str) -> str:
    return f"/v2/models/{escaped(name)}" + f"/versions/{version}" * bool(version)


def responses(
    target: Target, reply: client.Reply, expected: list[list[Tensor]]
) -> list[list[Tensor]]:
    """Raises ValueError for a reply that a gateway would not give."""
    try:
        return _streamed(target, reply, expected) if target.decoupled else [_binary(reply)]
    except (LookupError, TypeError, AttributeError, GatewayError) as error:
        raise ValueError(error) from None


def _binary(reply: client.Reply) -> list[Tensor]:
    tensors, end = [], reply.json_length
    for entry in reply.json()["outputs"]:
        start, end = end, end + entry["parameters"]["binary_data_size"]
        datatype, shape = entry["datatype"], tuple(entry["shape"])
        data = memoryview(reply.body)[start:end]
        if datatype != "BYTES" and byte_size(datatype, shape, data) != len(data):
            raise ValueError("an output does not fit its shape")
        tensors.append(Tensor(entry["name"], datatype, shape, [data]))
    return tensors


def _streamed(
    target: Target, reply: client.Reply, expected: list[list[Tensor]]
) -> list[list[Tensor]]:
    found = []
    for number, response in enumerate(json_body.loads(bytes(reply.body))["responses"]):
        before = {t.name: t.shape for t in expected[number]} if number < len(expected) else {}
        tensors = []
        for name, value in response["outputs"].items():
            datatype = target.outputs[name].datatype
            shape, chunks = decode_nested(value, datatype, name)
            if not math.prod(shape) and before.get(name, ())[: len(shape)] == shape:
                shape = before[name]  # `[]` cannot show the axes inside it
            tensors.append(Tensor(name, datatype, shape, chunks))
        found.append(tensors)
    return found
