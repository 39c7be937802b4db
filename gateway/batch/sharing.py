"""Which rows share a request, and each one's part of the reply. No I/O."""

import math
from collections.abc import Hashable
from typing import Any

import orjson

from gateway.batch.rows import Row
from gateway.batch.target import Target
from gateway.tensors.model import TensorSpec
from gateway.tensors.tensor import BYTES

MOST_ROWS = 1024
MOST_BYTES = 2**21  # a request takes no further row once it is this large
_MOST_REPLY_VALUES = 2**18
_PIECES = 4  # the gateway makes a split request's pieces smaller while live callers are in a hurry


def rows_per_request(target: Target) -> int:
    """With retry: false, rows that failed together could not be tried apart."""
    if not (target.split or target.merged) or not target.retry:
        return 1
    values = sum(abs(math.prod(spec.dims)) for spec in target.outputs.values()) or 1
    wanted = target.max_batch * (_PIECES if target.split else 1)
    return max(min(wanted, MOST_ROWS, _MOST_REPLY_VALUES // values), 1)


def _is_batch_of_one(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    return shape[:1] == (1,) and (len(shape) == len(spec.dims) + 1 or shape == spec.dims == (1,))


def _kind(row: Row, target: Target) -> Hashable:
    """Rows of one kind can be stacked. None for a row that goes alone."""
    batches = set()
    for name, shape in row.shapes.items():
        spec = target.inputs[name]
        batch = _is_batch_of_one(shape, spec)
        item = len(shape) == len(spec.dims) and spec.dims != (1,)
        scalar = not shape and (spec.datatype == BYTES or not row.values[name].startswith(b"{"))
        if not spec.batched or 0 in shape or not (batch or item or scalar):
            return None
        batches.add(batch)
    return frozenset(row.shapes.items()) if len(batches) == 1 else None


def groups(rows: list[Row], target: Target) -> list[list[Row]]:
    if len(rows) == 1:
        return [rows]
    kinds: dict[Hashable, Hashable] = {}
    found: dict[Hashable, list[Row]] = {}
    for row in rows:
        # Rows are mostly alike, so each layout is judged once. An object may stand for a file.
        layout = *row.shapes.items(), *(value[0] == ord("{") for value in row.values.values())
        if layout not in kinds:
            kinds[layout] = _kind(row, target)
        found.setdefault(kinds[layout] or row.number, []).append(row)
    return list(found.values())


def body(rows: list[Row], target: Target) -> bytes:
    inputs = {}
    for name, text in rows[0].values.items():
        if len(rows) > 1:
            shape, rank = rows[0].shapes[name], len(target.inputs[name].dims)
            values = [row.values[name] for row in rows]
            if len(shape) > rank:
                values = [value[1:-1] for value in values]
            before, after = (b"", b"") if shape else (b"[" * rank, b"]" * rank)
            text = b"[%b%b%b]" % (before, (after + b"," + before).join(values), after)
        inputs[name] = orjson.Fragment(text)
    return orjson.dumps({"inputs": inputs})


def answers(rows: list[Row], reply: dict[str, Any], target: Target) -> list[dict[str, Any]] | None:
    """What each row would have got alone. None if the reply does not show which part is whose."""
    if len(rows) == 1:
        if "responses" in reply:
            return [{"responses": [{"outputs": each["outputs"]} for each in reply["responses"]]}]
        return [{"outputs": reply["outputs"]}]
    outputs = reply.get("outputs", {})
    for name, value in outputs.items():
        spec = target.outputs.get(name)
        if not spec or not _has_rank(value, len(spec.dims) + 1) or len(value) != len(rows):
            return None
    name, shape = next(iter(rows[0].shapes.items()))
    with_axis = _is_batch_of_one(shape, target.inputs[name])
    return [
        {"outputs": {n: [v[index]] if with_axis else v[index] for n, v in outputs.items()}}
        for index in range(len(rows))
    ]


def _has_rank(value: Any, rank: int) -> bool:
    for _ in range(rank):
        if type(value) is not list:
            return False
        if not value:
            break
        value = value[0]
    return True
