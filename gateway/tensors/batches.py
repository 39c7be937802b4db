"""Splits a batch that is too large for its model, and joins the pieces' replies."""

import dataclasses
from array import array
from collections.abc import Callable, Sequence
from itertools import chain, islice

from gateway.errors import InvalidRequest, ModelError, Unavailable
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import BYTES, Reply, Request, Shape, Tensor, element_spans


def split_work(request: Request) -> int:
    """Only BYTES tensors take time to split: their rows must be found element by element."""
    return sum(tensor.size for tensor in request.inputs if tensor.datatype == BYTES)


def cutter(request: Request, model: Model) -> Callable[[int, int], Request]:
    """Finds where each row begins. The result then cuts a piece, from its first row and length."""
    offsets = {t.name: _row_offsets(t) for t in request.inputs if model.inputs[t.name].batched}

    def cut(first: int, rows: int) -> Request:
        inputs = [
            _rows(whole, rows, *offsets[whole.name][first : first + rows + 1 : rows])
            if whole.name in offsets
            else whole
            for whole in request.inputs
        ]
        return dataclasses.replace(request, inputs=inputs, rows=rows)

    return cut


def _row_offsets(tensor: Tensor) -> Sequence[int]:
    """The offset of each row, then the end of the last. Empty if the tensor has no bytes."""
    if not tensor.size:
        return ()
    if tensor.datatype != BYTES:
        step = tensor.size // tensor.shape[0]
        return range(0, tensor.size + step, step)
    step = tensor.count // tensor.shape[0]
    last_of_each = islice(element_spans(tensor.data(), tensor.count), step - 1, None, step)
    return array("q", chain([0], (end for _, end in last_of_each)))


def _rows(tensor: Tensor, rows: int, start: int = 0, end: int = 0) -> Tensor:
    data = memoryview(tensor.data())[start:end]
    return Tensor(tensor.name, tensor.datatype, (rows, *tensor.shape[1:]), [data])


def has_batch_axis(output: Tensor, spec: TensorSpec | None) -> bool:
    """Triton does not check a reply against the config, and some models leave this axis out."""
    return spec is None or len(output.shape) > len(spec.dims)


def check_piece(reply: Reply, piece_rows: int, model: Model, rows: int) -> None:
    """Raises unless each output can be shared out among the piece's items."""
    for output in reply.outputs:
        if _is_one_item(output, model):
            continue
        spec = model.outputs.get(output.name)
        # With `dims: [4]`, a reply of [4] to four items is one item's worth, and not one for each.
        as_one_item = spec and piece_rows > 1 and spec.dims[:1] == (piece_rows,)
        if output.shape[:1] != (piece_rows,) or (as_one_item and not has_batch_axis(output, spec)):
            why = f"has the shape {list(output.shape)} for {piece_rows} items, with no batch axis"
            raise _cannot_join(model, rows, f'output "{output.name}" {why}')


def join(replies: list[Reply], model: Model, rows: int) -> Reply:
    """Each reply has passed `check_piece`."""
    first = replies[0]
    by_name = [{tensor.name: tensor for tensor in reply.outputs} for reply in replies]
    if any(outputs.keys() != by_name[0].keys() for outputs in by_name):
        raise _cannot_join(model, rows, "they have different outputs")
    if any(reply.version != first.version for reply in replies):
        raise _cannot_join(model, rows, "the model's version changed between them")
    joined = []
    for head in first.outputs:
        pieces, item = [outputs[head.name] for outputs in by_name], _item_shape(head, model)
        for piece in pieces:
            if (piece.datatype, _item_shape(piece, model)) != (head.datatype, item):
                both = " and ".join(f"{t.datatype} {list(t.shape)}" for t in (head, piece))
                raise _cannot_join(model, rows, f'output "{head.name}" has the shapes {both}')
        chunks = [chunk for piece in pieces for chunk in piece.chunks]
        joined.append(Tensor(head.name, head.datatype, (rows, *item), chunks))
    return Reply(first.version, joined, first.parameters)


def join_rows(replies: list[Reply], model: Model) -> Reply:
    """For replies that each have one output, whose first axis is known to be the items."""
    if len({reply.version for reply in replies}) > 1:
        raise Unavailable(f'model "{model.name}" changed its version during this batch; retry')
    head, *_ = pieces = [reply.outputs[0] for reply in replies]
    for piece in pieces:
        if (piece.datatype, piece.shape[1:]) != (head.datatype, head.shape[1:]):
            both = " and ".join(f"{t.datatype} {list(t.shape[1:])}" for t in (head, piece))
            raise ModelError(f'model "{model.name}" gave both {both} as output "{head.name}"')
    shape = (sum(piece.shape[0] for piece in pieces), *head.shape[1:])
    chunks = [chunk for piece in pieces for chunk in piece.chunks]
    return Reply(replies[0].version, [Tensor(head.name, head.datatype, shape, chunks)])


def _is_one_item(output: Tensor, model: Model) -> bool:
    """A model that takes one item at a time can answer for it without the batch axis."""
    spec = model.outputs.get(output.name)
    return model.max_batch == 1 and not (output.shape[:1] == (1,) and has_batch_axis(output, spec))


def _item_shape(output: Tensor, model: Model) -> Shape:
    return output.shape if _is_one_item(output, model) else output.shape[1:]


def _cannot_join(model: Model, rows: int, why: str) -> InvalidRequest:
    return InvalidRequest(
        f'a batch of {rows} runs in pieces of {model.max_batch} on model "{model.name}", and '
        f"they cannot be joined: {why}; send at most {model.max_batch} items in a request"
    )
