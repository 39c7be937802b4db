"""Joins the rows of several requests, and shares out the rows of their reply."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from gateway.tensors.batches import has_batch_axis
from gateway.tensors.model import Model
from gateway.tensors.offload import MANY, WORK_PER_STRING
from gateway.tensors.tensor import BYTES, Buffer, Reply, Request, Tensor, byte_size, element_spans


class CannotShare(Exception):
    """The reply does not show which part is whose. The message holds none of its values."""


def joined_inputs(requests: Sequence[Request], rows: int) -> list[Tensor]:
    """The requests have the same inputs, in any order. No bytes are copied."""
    chunks: dict[str, list[Buffer]] = {tensor.name: [] for tensor in requests[0].inputs}
    for request in requests:
        for tensor in request.inputs:
            chunks[tensor.name] += tensor.chunks
    first = requests[0].inputs
    return [Tensor(t.name, t.datatype, (rows, *t.shape[1:]), chunks[t.name]) for t in first]


def filling(request: Request, rows: int) -> list[Request]:
    """Repeats of the request's rows, which bring it to so many."""
    copies, rest = divmod(rows - request.rows, request.rows)
    # So many strings could not be walked on the event loop.
    if not rest or any(t.datatype == BYTES and t.count > MANY for t in request.inputs):
        return [request] * copies
    inputs = []
    for tensor in request.inputs:
        shape, data = (rest, *tensor.shape[1:]), memoryview(tensor.data())
        size = byte_size(tensor.datatype, shape, data)
        inputs.append(Tensor(tensor.name, tensor.datatype, shape, [data[:size]]))
    return [*[request] * copies, Request(inputs, rows=rest)]


def share_work(reply: Reply) -> int:
    return WORK_PER_STRING * sum([t.count for t in reply.outputs if t.datatype == BYTES])


def share(reply: Reply, requests: Sequence[Request], model: Model) -> list[Reply]:
    """One reply for each request. Each is a copy, so that no slow caller holds all the others'."""
    # Triton adds these to every reply of an ensemble.
    if any(not key.startswith("sequence_") for key in reply.parameters):
        raise CannotShare("its reply has parameters, which belong to no row")
    replies = [Reply(reply.version, [], reply.parameters) for _ in requests]
    bounds = [0, *accumulate([request.rows for request in requests])]
    for output in reply.outputs:
        name, datatype, item = output.name, output.datatype, output.shape[1:]
        _check_rows(output, bounds[-1], model, classified=bool(requests[0].outputs.get(name)))
        data, spans = output.data(), pairwise(_offsets(output, bounds))
        for each, request, (start, end) in zip(replies, requests, spans, strict=True):
            part = bytes(data[start:end])
            each.outputs.append(Tensor(name, datatype, (request.rows, *item), [part]))
    return replies


def _check_rows(output: Tensor, rows: int, model: Model, classified: bool) -> None:
    spec = model.outputs.get(output.name)
    one_value_each = spec is not None and spec.dims == (1,)
    if output.shape[:1] != (rows,) or not (
        classified or one_value_each or has_batch_axis(output, spec)
    ):
        raise CannotShare(
            f'its output "{output.name}" had the shape {list(output.shape)} for {rows} rows'
        )


def _offsets(output: Tensor, bounds: list[int]) -> list[int]:
    """Where in the data each of these rows begins."""
    if output.datatype != BYTES:
        row_bytes = output.size // bounds[-1]
        return [row * row_bytes for row in bounds]
    per_row = output.count // bounds[-1]
    wanted = dict.fromkeys([row * per_row for row in bounds], 0)
    try:
        for count, (_, end) in enumerate(element_spans(output.data(), output.count), 1):
            if count in wanted:
                wanted[count] = end
    except ValueError:
        raise CannotShare(f'its output "{output.name}" had too few strings') from None
    return [wanted[row * per_row] for row in bounds]
