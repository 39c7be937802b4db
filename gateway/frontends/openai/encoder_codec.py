"""What embeddings and rerank share: texts go in, and one row of floats comes back for each."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gateway.config.settings import Settings
from gateway.config.text import TextOfModel
from gateway.errors import ModelError
from gateway.frontends.openai.body import Body, item_refusal, refusal
from gateway.frontends.openai.codec import TextCodec
from gateway.frontends.openai.encoder_batch import EncoderBatch, TextBatch, TokenBatch
from gateway.frontends.openai.errors import BadParameter
from gateway.frontends.openai.signatures import Encoder, find_encoder, misfit
from gateway.runtime.executor import pause_point
from gateway.tensors.json_reply import JSON_BYTES_PER_VALUE
from gateway.tensors.model import Model
from gateway.tensors.offload import require_thread
from gateway.tensors.tensor import Array, Reply, Request, Tensor, raw
from gateway.text.long_text import Text, prefixed
from gateway.text.tokens import Side, Tokens

if TYPE_CHECKING:
    from gateway.text.tokenizer import Tokenizer

TRUNCATION_FIELDS = ("truncate", "truncate_prompt_tokens")

_USUAL_LIMIT = 512  # tokens, where neither the tokenizer's files nor the model's config has one
_WORK_PER_TEXT = 4096  # what tokenizing costs however short the text

_SIDES: dict[str | None, Side] = {"end": "right", "start": "left"}

# By task and model. An entry holds while the model's config and its settings are the same objects.
_encoders: dict[tuple[str, str], tuple[TextOfModel, Encoder]] = {}


class EncoderCodec(TextCodec):
    task: ClassVar[str]
    field: ClassVar[str]  # that holds the texts
    texts: list[Text]
    query: Text | None = None
    separate_items = True
    truncate: bool | None = None  # None leaves it to the settings
    _cut_to: int | None = None
    _per_text: int | None = None  # each text is first cut to this many tokens
    _side: Side | None = None
    _batch: EncoderBatch

    def __init__(self, body: Body, size: int, settings: Settings) -> None:
        super().__init__(body, size, settings)
        if type(given := body.get("truncate")) is str:
            word = body.word("truncate", ("none", "end", "start"))
            self.truncate, self._side = word != "none", _SIDES.get(word)
        elif given is not None:
            self.truncate = body.flag("truncate")
        if (tokens := body.get("truncate_prompt_tokens")) is not None:
            self._cut_to = None if tokens == -1 else body.integer("truncate_prompt_tokens")
            self.truncate = True

    def bind(self, model: Model, text: TextOfModel) -> None:
        known = _encoders.get((self.task, model.key))
        if not known or known[0] is not text or known[1].model is not model:
            found = find_encoder(model, text, self.task, self.assets.recipe.pooling)
            known = _encoders[self.task, model.key] = text, found
        self._text, self.encoder = known
        # A model that takes text has done what its own files say.
        self._prompt = self.assets.recipe.prompt if self.encoder.ids else text.prompt or ""
        if text.truncate == "start" and not self.encoder.ids:
            why = f"it decides by itself where to cut a text; unset models.{model.name}.truncate"
            raise misfit(model, self.task, why)
        # What `decode` has done so far. It may pause after any text, and is then called again.
        self._query_ids: list[Array] = []
        self._rows: list[Tokens] = []
        self._counted: list[tuple[Text, int | None]] = []

    def tokenizing_work(self, size: int) -> int:
        size += len(self._prompt) * len(self.texts)
        return super().tokenizing_work(size) + _WORK_PER_TEXT * len(self.texts)

    def _query(self) -> Text | None:
        return None if self.query is None else prefixed(self._prompt, self.query)

    def _item(self, text: Text) -> Text:
        """Of a pair, only the query gets the prompt."""
        return prefixed(self._prompt, text) if self.query is None else text

    def decode(self, model: Model, request_id: str) -> Request:
        tokenizer = self.assets.tokenizer
        if tokenizer or self._per_text:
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
            self.prompt_tokens = None
            texts = self._count(tokenizer) if tokenizer else self._uncounted()
            self._batch = TextBatch(self.encoder, texts, self._query())
        self.pieces = self._batch if self._batch.count > 1 else None
        request = self._batch.request(0, self._batch.starts[1])
        request.id = request_id
        return request

    def _count(self, tokenizer: "Tokenizer") -> list[Text]:
        """Sets `prompt_tokens`, and returns the texts as the model gets them."""
        most = self._per_text
        for text in map(self._item, self.texts[len(self._counted) :]):
            counted = tokenizer.cut(text, most) if most else (text, tokenizer.count(text))
            self._counted.append(counted)
            pause_point()
        added = (tokenizer.single if self.query is None else tokenizer.pair).added
        query = tokenizer.count(self._query() or "")
        counts = [count for _, count in self._counted if count is not None]
        if query is not None and len(counts) == len(self.texts):
            self.prompt_tokens = sum(counts) + (query + added) * len(counts)
        return [text for text, _ in self._counted]

    def _uncounted(self) -> list[Text]:
        if not (most := self._per_text):
            return [*map(self._item, self.texts)] if self._prompt else self.texts
        for index, text in enumerate(self.texts):
            if len(text) > most or len(text.encode()) > most:  # no token is shorter than a byte
                raise BadParameter(
                    "max_tokens_per_doc",
                    f'"max_tokens_per_doc" cannot be honoured: documents[{index}] may be longer, '
                    "and the gateway cannot count its tokens; leave it out, or set "
                    f"models.{self.encoder.model.name}.tokenizer",
                )
        return self.texts

    def _tokenize(self, tokenizer: "Tokenizer") -> TokenBatch:
        layout = tokenizer.single if self.query is None else tokenizer.pair
        side = self._side or _SIDES.get(self._text.truncate) or tokenizer.truncation_side
        truncate = self._text.truncate if self.truncate is None else self.truncate
        fixed = max(self.encoder.ids[0][1].dims[-1], 0)
        limit = self.assets.encoder_limit or fixed or _USUAL_LIMIT
        limit = min(limit, fixed or limit)
        cut_to = min(self._cut_to or limit, limit) if truncate else None
        if cut_to and cut_to <= layout.added + (self.query is not None):
            raise refusal(
                "truncate_prompt_tokens",
                f"leaves no room for text beside {layout.added} special tokens; raise it",
            )
        rows = self._rows
        if not rows and (query := self._query()) is not None:
            if not cut_to and tokenizer.is_far_over(query, limit):
                raise self._too_long(0, None, limit)
            self._query_ids = [tokenizer.encode(query, side=side)]
        # That is enough to see which of a pair is the longer.
        needed = max([cut_to, *map(len, self._query_ids)]) if cut_to else None
        for index, text in enumerate(map(self._item, self.texts[len(rows) :]), len(rows)):
            if not needed and tokenizer.is_far_over(text, limit):
                raise self._too_long(index, None, limit)
            if needed and self._per_text and (side == "left" or self._per_text < needed):
                ids = tokenizer.encode(text, self._per_text)
            else:
                ids = tokenizer.encode(text, needed, side)
            row = layout.fill(*self._query_ids, ids, cut_to=cut_to, side=side)
            if row.count > limit:
                raise self._too_long(index, row.count, limit)
            if not row.count:
                raise item_refusal(self.field, index, "has no tokens; send some text")
            rows.append(row)
            pause_point()
        self.prompt_tokens = sum(row.count for row in rows)
        skipped = self.encoder.pooling and not self.encoder.pooling.include_prompt
        prompt_tokens = tokenizer.prompt_tokens(self._prompt) if skipped else 0
        return TokenBatch(self.encoder, rows, tokenizer, limit, prompt_tokens)

    def _too_long(self, index: int, tokens: int | None, limit: int) -> BadParameter:
        characters, alone = len(self.texts[index]) + len(self.query or ""), self.query is None
        length = f"{tokens} tokens" if tokens else f"{characters} characters"
        # Cohere's client cannot send "truncate".
        cut = '"truncate": true' if alone else f'"max_tokens_per_doc": {limit}'
        name = self.encoder.model.name
        return item_refusal(
            self.field,
            index,
            f"has {length}{'' if alone else ' with the query'}, and the limit of model "
            f'"{name}" is {limit} tokens; shorten it, or send {cut}, or set models.{name}.truncate',
        )

    def encode_work(self, reply: Reply) -> int:
        if self.encoder.pooling and not self.pieces:
            return reply.size
        return reply.size * JSON_BYTES_PER_VALUE // 4 + 64 * self._batch.rows

    def results(self, reply: Reply) -> Array:
        """[texts, width]"""
        return self._batch.in_request_order(reply)

    def compared(self, reply: Reply) -> list[Tensor]:
        """A query's scores are one item, since it is their order that matters."""
        rows = self.results(reply).astype(np.float32)
        shape = rows.shape if self.query is None else (1, rows.size)
        return [Tensor(self.task, "FP32", shape, [raw(rows)])]

    def refuse_if_not_finite(self, rows: Array) -> None:
        if np.count_nonzero(finite := np.isfinite(rows)) < rows.size:
            index = np.flatnonzero(~finite.all(axis=1))[0]
            raise ModelError(
                f'model "{self.encoder.model.name}" gave NaN or an infinity for '
                f"{self.field}[{index}]"
            )
