"""Splits a batch that is too large for its model, and joins the pieces' replies."""

import dataclasses
import math
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from gateway.errors import InvalidRequest
from gateway.tensors.model import Model
from gateway.tensors.tensor import BYTES, Reply, Request, Tensor, element_spans


def split_work(request: Request) -> int:
    """Only BYTES tensors take time to split: their rows must be found element by element."""
    return sum(tensor.size for tensor in request.inputs if tensor.datatype == BYTES)


def split(request: Request, model: Model) -> Iterator[Request]:
    """Finds all the offsets before it returns. The iterator then builds each piece on demand."""
    offsets = {
        tensor.name: _piece_offsets(tensor, model.max_batch)
        for tensor in request.inputs
        if model.inputs[tensor.name].batched
    }

    def piece(index: int) -> Request:
        rows = min(model.max_batch, request.rows - index * model.max_batch)
        inputs = [
            _rows(whole, rows, *offsets[whole.name][index : index + 2])
            if whole.name in offsets
            else whole
            for whole in request.inputs
        ]
        return dataclasses.replace(request, inputs=inputs, rows=rows)

    return map(piece, range(math.ceil(request.rows / model.max_batch)))


def _piece_offsets(tensor: Tensor, max_rows: int) -> Sequence[int]:
    """The offset of each piece, then the end of the last. Empty if the tensor has no bytes."""
    if not tensor.size:
        return ()
    if tensor.datatype != BYTES:
        step = tensor.size // tensor.shape[0] * max_rows
        return range(0, tensor.size + step, step)
    step = tensor.count // tensor.shape[0] * max_rows
    last_of_each = islice(element_spans(tensor.data(), tensor.count), step - 1, None, step)
    return array("q", chain([0], (end for _, end in last_of_each), [tensor.size]))


def _rows(tensor: Tensor, rows: int, start: int = 0, end: int = 0) -> Tensor:
    data = memoryview(tensor.data())[start:end]
    return Tensor(tensor.name, tensor.datatype, (rows, *tensor.shape[1:]), [data])


def join(replies: list[Reply], model: Model, rows: int) -> Reply:
    def refusal(why: str) -> InvalidRequest:
        return InvalidRequest(
            f'a batch of {rows} runs in pieces of {model.max_batch} on model "{model.name}", and '
            f"they cannot be joined: {why}; send at most {model.max_batch} items in a request"
        )

    first = replies[0]
    by_name = [{tensor.name: tensor for tensor in reply.outputs} for reply in replies]
    if any(outputs.keys() != by_name[0].keys() for outputs in by_name):
        raise refusal("they have different outputs")
    if any(reply.version != first.version for reply in replies):
        raise refusal("the model's version changed between them")
    joined = []
    for head in first.outputs:
        pieces = [outputs[head.name] for outputs in by_name]
        for index, piece in enumerate(pieces):
            expected = (min(model.max_batch, rows - index * model.max_batch), *head.shape[1:])
            if piece.shape != expected:
                raise refusal(
                    f'output "{head.name}" has the shape {list(piece.shape)} in one, '
                    f"where {list(expected)} is needed"
                )
        chunks = [chunk for piece in pieces for chunk in piece.chunks]
        joined.append(Tensor(head.name, head.datatype, (rows, *head.shape[1:]), chunks))
    return Reply(first.version, joined, first.parameters)
