"""The format of POST /v1/rerank and /v2/rerank, which is Cohere's."""

from typing import Any

import numpy as np
import orjson

from gateway.config.settings import Settings
from gateway.errors import ModelError, TooLarge
from gateway.frontends.openai.body import BOOKKEEPING, Body, item_refusal, read_text
from gateway.frontends.openai.encoder_codec import TRUNCATION_FIELDS, EncoderCodec
from gateway.frontends.openai.signatures import RERANK
from gateway.pipeline.codec import Encoded
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply, Request
from gateway.text.long_text import Text

MAX_DOCUMENTS = 10_000

_FIELDS = {"model", "query", "documents", "top_n", "return_documents", "max_tokens_per_doc"}
_FIELDS |= {"priority", *TRUNCATION_FIELDS, *BOOKKEEPING}
_UNSUPPORTED = {"rank_fields": ([], ["text"]), "max_chunks_per_doc": (1,)}


class RerankCodec(EncoderCodec):
    task = RERANK
    field = "documents"
    operation = "rerank"

    def __init__(self, document: Any, size: int, settings: Settings) -> None:
        body = Body(document, _FIELDS, _UNSUPPORTED)
        super().__init__(body, size, settings)
        self.query = body.text("query")
        given = body.items("documents", MAX_DOCUMENTS, "a list of strings")
        self.texts = [_text(each, index) for index, each in enumerate(given)]
        self._top_n = body.integer("top_n")
        self._return_documents = body.flag("return_documents")
        self._per_text = body.integer("max_tokens_per_doc")
        self.truncate = bool(self._per_text) or self.truncate
        limit = int(settings.limits.max_body_bytes)
        if len(self.query.encode()) * len(given) > limit:
            raise TooLarge(
                f"with a copy for each document, the query takes more than {limit} bytes "
                "(limits.max_body_bytes); shorten it, or send fewer documents"
            )

    def decode(self, model: Model, request_id: str) -> Request:
        self._id = request_id
        return super().decode(model, request_id)

    def encode_work(self, reply: Reply) -> int:
        texts = sum(map(len, self.texts)) if self._return_documents else 0
        return super().encode_work(reply) + texts

    def encode(self, reply: Reply) -> Encoded:
        rows, name = self.results(reply), self.encoder.model.name
        if rows.shape[1] != 1:
            raise ModelError(f'model "{name}" gave {rows.shape[1]} scores for each document')
        self.refuse_if_not_finite(rows)
        scores, results = rows[:, 0], []
        if (
            activation := self.assets.recipe.activation
        ) and self.encoder.output.name.lower() == "logits":
            scores = activation(scores.astype(np.float64))  # in float32, high scores would tie
        for index in np.argsort(-scores, kind="stable")[: self._top_n].tolist():
            result = {"index": index, "relevance_score": scores[index]}
            if self._return_documents:
                result["document"] = {"text": str(self.texts[index])}
            results.append(result)
        tokens = self.prompt_tokens
        meta = {} if tokens is None else {"tokens": {"input_tokens": tokens}}
        body = {"id": self._id, "model": name, "version": reply.version, "results": results}
        return Encoded([orjson.dumps(body | {"meta": meta}, option=orjson.OPT_SERIALIZE_NUMPY)])


def _text(document: Any, index: int) -> Text:
    if type(document) is dict:
        if "text" not in document:
            raise item_refusal("documents", index, 'has no "text"; add it, or send a string')
        document = document["text"]
    return read_text(document, "documents", index)
