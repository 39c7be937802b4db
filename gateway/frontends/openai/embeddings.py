"""The format of POST /v1/embeddings."""

from binascii import b2a_base64
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from gateway.config.settings import Settings
from gateway.frontends.openai.body import BOOKKEEPING, Body, holds_token_ids, read_text, refusal
from gateway.frontends.openai.encoder_codec import TRUNCATION_FIELDS, EncoderCodec
from gateway.frontends.openai.signatures import EMBEDDINGS
from gateway.pipeline.codec import Encoded
from gateway.tensors.model import Model
from gateway.tensors.offload import stop_if_abandoned
from gateway.tensors.tensor import Array, Reply, Request
from gateway.text.long_text import Text
from gateway.text.vectors import unit_length

MAX_INPUTS = 2048

_FIELDS = {"model", "input", "encoding_format", "dimensions", *TRUNCATION_FIELDS, *BOOKKEEPING}
_VALUES_AT_ONCE = 2**18  # limits how long one call of orjson holds the GIL


class EmbeddingsCodec(EncoderCodec):
    task = EMBEDDINGS
    field = "input"
    operation = "embeddings"

    def __init__(self, document: Any, size: int, settings: Settings) -> None:
        body = Body(document, _FIELDS, {})
        super().__init__(body, size, settings)
        self._base64 = body.word("encoding_format", ("float", "base64")) == "base64"
        self._dimensions = body.integer("dimensions")
        given = body.get("input")
        if isinstance(given, Text):
            given = [given]
        elif holds_token_ids(given):
            raise body.refusal(
                "input",
                "holds token ids, which mean nothing to this model's tokenizer; send text. With "
                "LangChain, use OpenAIEmbeddings(check_embedding_ctx_length=False)",
            )
        else:
            given = body.items("input", MAX_INPUTS, "a string or a list of strings")
        self.texts = [read_text(text, "input", index) for index, text in enumerate(given)]

    def decode(self, model: Model, request_id: str) -> Request:
        if self._dimensions and (width := self.encoder.width):
            self._check_dimensions(self._dimensions, width)
        return super().decode(model, request_id)

    def _check_dimensions(self, dimensions: int, width: int) -> None:
        if dimensions > width:
            raise refusal(
                "dimensions",
                f'is {dimensions}, but the vectors of model "{self.encoder.model.name}" have '
                f"only {width}; ask for no more than that",
            )

    def encode(self, reply: Reply) -> Encoded:
        vectors = self.results(reply)
        if self._dimensions:
            self._check_dimensions(self._dimensions, vectors.shape[1])
            vectors = unit_length(vectors[:, : self._dimensions])
        if self._base64 and vectors.itemsize != 4:
            with np.errstate(over="ignore"):
                vectors = vectors.astype(np.float32)
        self.refuse_if_not_finite(vectors)
        data = [
            {"object": "embedding", "index": index, "embedding": embedding}
            for index, embedding in enumerate(self._embeddings(vectors))
        ]
        name = self.encoder.model.name
        body: dict[str, Any] = {
            "object": "list",
            "data": data,
            "model": name,
            "version": reply.version,
        }
        body["usage"] = dict.fromkeys(("prompt_tokens", "total_tokens"), self.prompt_tokens or 0)
        return Encoded([orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)])

    def _embeddings(self, vectors: Array) -> Iterator[object]:
        for index in range(len(vectors)):
            vector = vectors[index]
            if self._base64:
                yield b2a_base64(vector.data, newline=False).decode()
            elif vectors.size <= _VALUES_AT_ONCE:
                yield vector
            else:
                stop_if_abandoned()
                yield orjson.Fragment(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))

    def encode_work(self, reply: Reply) -> int:
        work = super().encode_work(reply)
        return work // 3 if self._base64 and not self.encoder.pooling else work
