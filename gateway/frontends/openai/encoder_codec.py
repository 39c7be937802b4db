"""What embeddings and rerank share: texts go in, and one row of floats comes back for each."""

from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from gateway.config.settings import Settings
from gateway.config.text import TextOfModel
from gateway.errors import ModelError
from gateway.frontends.openai.body import Body, item_refusal, refusal
from gateway.frontends.openai.codec import TextCodec
from gateway.frontends.openai.encoder_batch import EncoderBatch, TextBatch, TokenBatch
from gateway.frontends.openai.signatures import Encoder, find_encoder
from gateway.tensors.json_reply import JSON_BYTES_PER_VALUE
from gateway.tensors.model import Model
from gateway.tensors.offload import require_thread, stop_if_abandoned
from gateway.tensors.tensor import Array, Reply, Request

if TYPE_CHECKING:
    from gateway.text.tokenizer import Tokenizer

TRUNCATION_FIELDS = ("truncate", "truncate_prompt_tokens")

_USUAL_LIMIT = 512  # tokens, where neither the tokenizer's files nor the model's config has one
_WORK_PER_TEXT = 4096  # what tokenizing costs however short the text

# By task and model. An entry holds while the model's config and its settings are the same objects.
_encoders: dict[tuple[str, str], tuple[TextOfModel, Encoder]] = {}


class EncoderCodec(TextCodec):
    task: ClassVar[str]
    field: ClassVar[str]  # that holds the texts
    texts: list[str]
    query: str | None = None
    separate_items = True
    truncate = False
    _cut_to: int | None = None
    _side: Literal["left", "right"] = "right"
    _batch: EncoderBatch

    def __init__(self, body: Body, size: int, settings: Settings) -> None:
        super().__init__(body, size, settings)
        if type(given := body.get("truncate")) is str:
            word = body.word("truncate", ("none", "end", "start"))
            self.truncate, self._side = word != "none", "left" if word == "start" else "right"
        elif given is not None:
            self.truncate = body.flag("truncate")
        if (tokens := body.get("truncate_prompt_tokens")) is not None:
            self._cut_to = None if tokens == -1 else body.integer("truncate_prompt_tokens")
            self.truncate = True

    def bind(self, model: Model, text: TextOfModel) -> None:
        known = _encoders.get((self.task, model.key))
        if not known or known[0] is not text or known[1].model is not model:
            known = _encoders[self.task, model.key] = text, find_encoder(model, text, self.task)
        self.encoder = known[1]

    def tokenizing_work(self, size: int) -> int:
        size += len(self.query or "") * len(self.texts)
        return super().tokenizing_work(size) + _WORK_PER_TEXT * len(self.texts)

    def decode(self, model: Model, request_id: str) -> Request:
        tokenizer = self.assets.tokenizer
        if tokenizer:
            require_thread()
        if tokenizer and self.encoder.ids:
            self._batch = self._tokenize(tokenizer)
        else:
            if self._cut_to or self._side == "left":
                raise refusal(
                    "truncate_prompt_tokens" if self._cut_to else "truncate",
                    f'cannot be honoured: model "{model.name}" takes text, and decides by itself '
                    "where to cut it; leave it out",
                )
            self.prompt_tokens = self._count(tokenizer) if tokenizer else None
            self._batch = TextBatch(self.encoder, self.texts, self.query)
        self.pieces = self._batch if self._batch.count > 1 else None
        request = self._batch.request(0)
        request.id = request_id
        return request

    def _count(self, tokenizer: "Tokenizer") -> int | None:
        query = 0 if self.query is None else tokenizer.count(self.query, special=False)
        added, total = tokenizer.overhead(len(self.encoder.texts)), 0
        for text in self.texts:
            stop_if_abandoned()
            if query is None or (count := tokenizer.count(text, special=False)) is None:
                return None
            total += query + count + added
        return total

    def _tokenize(self, tokenizer: "Tokenizer") -> TokenBatch:
        query = () if self.query is None else (self.query,)
        fixed = max(self.encoder.ids[0][1].dims[-1], 0)
        limit = self.assets.limit or fixed or _USUAL_LIMIT
        limit = min(limit, fixed or limit)
        cut_to = min(self._cut_to or limit, limit) if self.truncate else None
        if cut_to and cut_to <= (added := tokenizer.overhead(len(query) + 1)) + len(query):
            raise refusal(
                "truncate_prompt_tokens",
                f"leaves no room for text beside {added} special tokens; raise it",
            )
        all_tokens = []
        for index, text in enumerate(self.texts):
            stop_if_abandoned()
            tokens = tokenizer.encode((*query, text), cut_to, self._side)
            if tokens is None or len(tokens.ids) > limit:
                characters = sum(map(len, (*query, text)))
                length = f"{len(tokens.ids)} tokens" if tokens else f"{characters} characters"
                # Cohere's client cannot send "truncate".
                cut = f'"max_tokens_per_doc": {limit}' if query else '"truncate": true'
                raise item_refusal(
                    self.field,
                    index,
                    f"has {length}{' with the query' if query else ''}, and the limit of model "
                    f'"{self.encoder.model.name}" is {limit} tokens; shorten it, or send {cut}',
                )
            if not len(tokens.ids):
                raise item_refusal(self.field, index, "has no tokens; send some text")
            all_tokens.append(tokens)
        self.prompt_tokens = sum(len(tokens.ids) for tokens in all_tokens)
        return TokenBatch(self.encoder, all_tokens, tokenizer.pad_id, limit)

    def encode_work(self, reply: Reply) -> int:
        if self.encoder.pooling and not self.pieces:
            return reply.size
        return reply.size * JSON_BYTES_PER_VALUE // 4 + 64 * self._batch.rows

    def results(self, reply: Reply) -> Array:
        """[texts, width]"""
        return self._batch.in_request_order(reply)

    def refuse_if_not_finite(self, rows: Array) -> None:
        if np.count_nonzero(finite := np.isfinite(rows)) < rows.size:
            index = np.flatnonzero(~finite.all(axis=1))[0]
            raise ModelError(
                f'model "{self.encoder.model.name}" gave NaN or an infinity for '
                f"{self.field}[{index}]"
            )
