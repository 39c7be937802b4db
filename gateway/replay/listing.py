"""The command `requests`: each record as a line of JSON."""

import dataclasses
import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import orjson

from gateway.capture.reader import Filter, Reader, Record
from gateway.capture.schema import Flag
from gateway.errors import SetupError
from gateway.replay.since import write_time
from gateway.tensors.json_reply import parameters_json, tensor_json
from gateway.tensors.tensor import BYTES, Tensor, byte_size


def print_requests(folder: Path, wanted: Filter) -> int:
    found = False
    with Reader(folder, _warn) as reader:
        reader.select(wanted)
        try:
            for record in filter(None, map(reader.read, reader.places())):
                sys.stdout.buffer.write(as_line(record))
                found = True
            sys.stdout.buffer.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits
            if not isinstance(error, BrokenPipeError):  # as after `| head`
                raise SetupError(f"cannot write the output: {error.strerror}") from None
            return 0
    if not found:
        _warn(f"no request in {folder} matches")
    return int(bool(reader.damaged))


def _warn(text: str) -> None:
    print(f"triton-gateway: {text}", file=sys.stderr)


def as_line(record: Record) -> bytes:
    row, requests, replies = record.row, record.requests, record.replies
    line: dict[str, Any] = {
        "id": row.id,
        "time": write_time(row.time),
        "tenant": row.tenant,
        "model": row.model,
        "version": row.version,
        "status": row.status,
        "code": row.code,
        "ms": round(row.ms, 1),
        "parameters": parameters_json(requests[0].parameters) if requests else {},
        "inputs": _by_name([request.inputs for request in requests], row.flags),
        "outputs": None,
    }
    if row.flags & Flag.STREAM:
        line["responses"] = [
            {"outputs": _by_name([reply.outputs], row.flags)}
            | ({"parameters": parameters_json(reply.parameters)} if reply.parameters else {})
            for reply in replies
        ]
    else:
        line["outputs"] = _by_name([reply.outputs for reply in replies], row.flags)
    more = {"alias": row.alias, "body_id": row.body_id, "error": row.error}
    line |= {name: value for name, value in more.items() if value}
    if row.flags & Flag.CUT:
        line["complete"] = False
    return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)


def _by_name(pieces: list[list[Tensor]], flags: int) -> dict[str, orjson.Fragment] | None:
    """The rows of several pieces make one list. They may differ in length, by their padding."""
    if not pieces:
        return None
    texts = defaultdict[str, list[bytes]](list)
    for tensor in (tensor for piece in pieces for tensor in piece):
        shape = tensor.shape
        if flags & Flag.ONE_ITEM and len(shape) > 1 and shape[0] == 1:
            shape = shape[1:]
        text = orjson.dumps(tensor_json(without_padding(tensor), shape))
        has_rows = flags & Flag.PIECES and flags & Flag.BATCHED and shape
        texts[tensor.name].append(text[1:-1] if has_rows else text)
        if flags & Flag.PIECES and not texts[tensor.name][-1]:
            texts[tensor.name].pop()
    if flags & Flag.PIECES:
        return {name: orjson.Fragment(b"[%b]" % b",".join(each)) for name, each in texts.items()}
    return {name: orjson.Fragment(each[0]) for name, each in texts.items()}


def without_padding(tensor: Tensor) -> Tensor:
    """Some of TensorRT's layouts take more bytes than their shape."""
    if tensor.datatype == BYTES:
        return tensor
    data = tensor.data()
    return dataclasses.replace(
        tensor, chunks=[data[: byte_size(tensor.datatype, tensor.shape, b"")]]
    )
