"""Puts special tokens around the ids of a text or a pair, and cuts them to a limit.

The library does this only while it tokenizes, so it would tokenize a query for each document.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gateway.tensors.tensor import Array

# Tokenizing cannot be interrupted, and can take fifty times the text's size in memory.
MAX_CHARACTERS = 2_000_000

Side = Literal["left", "right"]


class Layout:
    """The template of a post-processor, as in tokenizer.json."""

    def __init__(self, pieces: list[dict[str, Any]], typed: bool) -> None:
        # Each is the index of a text, or the ids of special tokens.
        self.pieces: list[int | Array] = [
            "AB".index(each["seq"]) if "seq" in each else np.array(each["ids"], np.int32)
            for each in pieces
        ]
        self.type_ids = [each.get("type_id", 0) * typed for each in pieces]
        self.added = sum(len(each.get("ids", ())) for each in pieces)

    def fill(self, *texts: Array, cut_to: int | None = None, side: Side = "right") -> "Tokens":
        """A pair is cut as by the library's `longest_first`. The first text is never copied."""
        count = self.added + sum(map(len, texts))
        if cut_to and count > cut_to:
            count, room, (*first, last) = cut_to, cut_to - self.added, texts
            if first:
                half = (room + (len(first[0]) > len(last))) // 2  # the longer gets an odd token
                first = [_cut(first[0], max(half, room - len(last)), side)]
            texts = (*first, _cut(last, room - sum(map(len, first)), side).copy())
        return Tokens(self, texts, count)


def _cut(ids: Array, most: int, side: Side) -> Array:
    return ids[:most] if side == "right" else ids[max(len(ids) - most, 0) :]


@dataclass(slots=True)
class Tokens:
    """One row for a model. It is joined only when it is sent, so all rows share their query."""

    layout: Layout
    texts: tuple[Array, ...]
    count: int

    def pieces(self) -> list[Array]:
        return [self.texts[each] if isinstance(each, int) else each for each in self.layout.pieces]


def join(rows: Sequence[Tokens]) -> tuple[Array, Array]:
    """The ids of all the rows, end to end, and their type ids."""
    pieces = [piece for row in rows for piece in row.pieces()]
    type_ids = np.array(rows[0].layout.type_ids * len(rows), np.int32)
    return np.concatenate(pieces), type_ids.repeat([len(piece) for piece in pieces])
