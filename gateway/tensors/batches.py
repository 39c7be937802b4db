"""Splits a batch that is too large for its model, and joins the pieces' replies."""

import dataclasses
from collections.abc import Iterator

from gateway.errors import InvalidRequest
from gateway.tensors.model import Model
from gateway.tensors.tensor import BYTES, Reply, Request, Tensor, element_spans


def split(request: Request, model: Model) -> Iterator[Request]:
    columns = [
        _split_tensor(tensor, model.max_batch) if model.inputs[tensor.name].batched else None
        for tensor in request.inputs
    ]
    for start in range(0, request.rows, model.max_batch):
        inputs = [
            whole if pieces is None else next(pieces)
            for pieces, whole in zip(columns, request.inputs, strict=True)
        ]
        rows = min(model.max_batch, request.rows - start)
        yield dataclasses.replace(request, inputs=inputs, rows=rows)


def _split_tensor(tensor: Tensor, max_rows: int) -> Iterator[Tensor]:
    data, (total, *dims) = memoryview(tensor.data()), tensor.shape
    offset = 0
    for start in range(0, total, max_rows):
        rows = min(max_rows, total - start)
        if tensor.datatype == BYTES:
            spans = element_spans(data[offset:], tensor.count // total * rows)
            size = max((end for _, end in spans), default=0)
        else:
            size = len(data) // total * rows
        yield Tensor(tensor.name, tensor.datatype, (rows, *dims), [data[offset : offset + size]])
        offset += size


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
