"""The calls to an encoder for one request's texts, and one row of results for each text."""

import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gateway.errors import ModelError
from gateway.frontends.openai.signatures import IDS, MASK, Encoder, shape_for
from gateway.pipeline.codec import Pieces
from gateway.tensors.batches import join_rows
from gateway.tensors.offload import require_thread
from gateway.tensors.tensor import (
    BYTES,
    DTYPES,
    FLOATS,
    Array,
    Reply,
    Request,
    Tensor,
    pack_elements,
    raw,
)
from gateway.text.long_text import Text
from gateway.text.tokens import Tokens, join

if TYPE_CHECKING:
    from gateway.text.tokenizer import Tokenizer

_MAX_TOKENS_IN_A_CALL = 16_384  # its token vectors then take 64 MiB, at a width of 1024
_BYTES_PER_ROW = 400  # of Python objects
_PAD_TO = 8  # requests can share a batch only if their lengths are equal


class EncoderBatch(Pieces):
    """Items are numbered in the order in which they run. No piece reaches past one of `starts`."""

    order: Array | None = None  # the index that each had in the request, if they were sorted

    def __init__(self, encoder: Encoder, starts: Sequence[int]) -> None:
        self.encoder = encoder
        self.starts = starts
        self.count, self.rows = len(starts) - 1, starts[-1]
        self.usual_rows = math.ceil(self.rows / self.count)

    @abstractmethod
    def inputs(self, start: int, end: int) -> list[Tensor]: ...

    def furthest_end(self, start: int) -> int:
        return self.starts[bisect_right(self.starts, start)]

    def join(self, replies: list[Reply]) -> Reply:
        return join_rows(replies, self.encoder.model)

    def request(self, start: int, end: int) -> Request:
        return Request(self.inputs(start, end), {self.encoder.output.name: {}}, rows=end - start)

    def reduce_work(self, reply: Reply) -> int:
        return reply.size if self.encoder.pooling else 0

    def reduce(self, start: int, end: int, reply: Reply) -> Reply:
        rows, name = self.results(start, end, reply), self.encoder.output.name
        return Reply(
            reply.version, [Tensor(name, f"FP{rows.itemsize * 8}", rows.shape, [raw(rows)])]
        )

    def results(self, start: int, end: int, reply: Reply) -> Array:
        """[items, width], as float32 or float64. A model's reply may differ from its config."""
        tensor, rows = self._output(reply), end - start
        shape, width = tensor.shape, tensor.count // rows
        if len(shape) > 1 and shape[0] == rows:
            fits = width == max(shape[1:])
        elif rows == 1:
            fits = width == max(shape, default=1)
        else:  # a flat list
            fits = width == (self.encoder.width or 1) and tensor.count == max(shape, default=1)
        if not (fits and width and width * rows == tensor.count):
            raise self._wrong_shape(tensor, f"one result for each of {rows} texts")
        values = tensor.array().reshape(rows, width)
        return values if values.itemsize >= 4 else values.astype(np.float32)

    def in_request_order(self, reply: Reply) -> Array:
        """Takes the only reply, or the joined one."""
        if self.count == 1:
            rows = self.results(0, self.rows, reply)
        else:
            rows = reply.outputs[0].array().reshape(self.rows, -1)
        return rows if self.order is None else rows[np.argsort(self.order)]

    def _output(self, reply: Reply) -> Tensor:
        name = self.encoder.output.name
        for tensor in reply.outputs:
            if tensor.name == name and tensor.datatype in FLOATS:
                return tensor
        raise ModelError(f'model "{self.encoder.model.name}" gave no float output "{name}"')

    def _wrong_shape(self, tensor: Tensor, wanted: str) -> ModelError:
        return ModelError(
            f'model "{self.encoder.model.name}" gave output "{tensor.name}" the shape '
            f"{list(tensor.shape)}, which is not {wanted}"
        )


class TextBatch(EncoderBatch):
    """For a model that tokenizes by itself. A query goes with each of the texts."""

    def __init__(self, encoder: Encoder, texts: list[Text], query: Text | None = None) -> None:
        super().__init__(encoder, [*range(0, len(texts), encoder.max_rows), len(texts)])
        self._texts, self._query = texts, query

    def request_work(self, start: int, end: int) -> int:
        texts = self._texts[start:end]
        return sum(map(len, texts)) + len(self._query or "") * len(texts)

    def inputs(self, start: int, end: int) -> list[Tensor]:
        spec, rows = self.encoder.texts[-1], end - start
        data = pack_elements(text.encode() for text in self._texts[start:end])
        tensors = [Tensor(spec.name, BYTES, shape_for(spec, rows), [data])]
        if self._query is not None:
            spec = self.encoder.texts[0]
            shape = shape_for(spec, rows)
            data = pack_elements([self._query.encode()]) * math.prod(shape)
            tensors.insert(0, Tensor(spec.name, BYTES, shape, [data]))
        return tensors


class TokenBatch(EncoderBatch):
    """For a model that takes ids. Texts of like length share a call, which saves padding."""

    def __init__(
        self,
        encoder: Encoder,
        tokens: list[Tokens],
        tokenizer: "Tokenizer",
        limit: int,
        prompt_tokens: int,
    ) -> None:
        self.order = np.argsort([each.count for each in tokens], kind="stable")
        self._tokens = [tokens[index] for index in self.order]
        self._lengths = [each.count for each in self._tokens]
        self.size = sum(_BYTES_PER_ROW + each.texts[-1].nbytes for each in tokens)
        self._pad_id, self._limit, self._prompt_tokens = tokenizer.pad_id, limit, prompt_tokens
        self._fixed_length = max(encoder.ids[0][1].dims[-1], 0)
        # Such a model may read its result at the last position. Padding on the left shifts the
        # positions, though, so that a result would depend on the other texts.
        self._pads_left = tokenizer.pads_left and not encoder.pooling
        # A model that has no mask would read the padding.
        self._may_pad = any(role == MASK for role, _ in encoder.ids) and not self._pads_left
        starts = [0]
        for index, length in enumerate(self._lengths[1:], 1):
            rows, padded = index - starts[-1] + 1, self._padded(length)
            is_full = rows > encoder.max_rows or rows * padded > _MAX_TOKENS_IN_A_CALL
            differs = not self._may_pad and padded != self._padded(self._lengths[index - 1])
            if is_full or differs:
                starts.append(index)
        super().__init__(encoder, [*starts, len(tokens)])

    def _padded(self, length: int) -> int:
        if self._fixed_length or not self._may_pad:
            return self._fixed_length or length
        return min(length + -length % _PAD_TO, self._limit)

    def request_work(self, start: int, end: int) -> int:
        return 8 * len(self.encoder.ids) * (end - start) * self._padded(self._lengths[end - 1])

    def inputs(self, start: int, end: int) -> list[Tensor]:
        require_thread()
        shape, tensors = (end - start, self._padded(self._lengths[end - 1])), []
        ids, type_ids = join(self._tokens[start:end])
        filled = np.arange(shape[1]) < np.array(self._lengths[start:end])[:, None]
        filled = filled[:, ::-1] if self._pads_left else filled
        for role, spec in self.encoder.ids:
            values = np.full(shape, self._pad_id if role == IDS else 0, DTYPES[spec.datatype])
            values[filled] = 1 if role == MASK else ids if role == IDS else type_ids
            tensors.append(
                Tensor(spec.name, spec.datatype, shape[-len(spec.shape) :], [raw(values)])
            )
        return tensors

    def results(self, start: int, end: int, reply: Reply) -> Array:
        if not (pooling := self.encoder.pooling):
            return super().results(start, end, reply)
        require_thread()
        lengths = self._lengths[start:end]
        tensor = self._output(reply)
        shape = (1, *tensor.shape) if len(tensor.shape) == 2 else tensor.shape
        if shape[:-1] != (len(lengths), self._padded(lengths[-1])) or not tensor.count:
            raise self._wrong_shape(tensor, "[texts, tokens, width]")
        if pooling.takes not in (None, shape[-1] * len(pooling.modes)):
            raise self._wrong_shape(tensor, "as wide as the layers in its tokenizer's folder take")
        return pooling(tensor.array().reshape(shape), lengths, self._prompt_tokens)
