"""The format of POST /v1/embeddings."""

from binascii import b2a_base64
from typing import Any

import numpy as np
import orjson

from gateway.config.settings import Settings
from gateway.frontends.openai.body import Body, holds_token_ids, read_text, refusal
from gateway.frontends.openai.encoder_codec import TRUNCATION_FIELDS, EncoderCodec
from gateway.frontends.openai.signatures import EMBEDDINGS
from gateway.pipeline.codec import Encoded
from gateway.tensors.model import Model
from gateway.tensors.offload import stop_if_abandoned
from gateway.tensors.tensor import Array, Reply, Request
from gateway.text.vectors import unit_length

MAX_INPUTS = 2048

_FIELDS = {"model", "input", "encoding_format", "dimensions", "user", *TRUNCATION_FIELDS}
_ITEM = b'{"object":"embedding","index":%d,"embedding":%b}'
_BASE64_ITEM = b'{"object":"embedding","index":%d,"embedding":"%b"}'
_REPLY = b'{"object":"list","data":[%b],"model":%b,"version":%b%b}'
_USAGE = b',"usage":{"prompt_tokens":%d,"total_tokens":%d}'


class EmbeddingsCodec(EncoderCodec):
    task = EMBEDDINGS
    field = "input"

    def __init__(self, document: Any, size: int, settings: Settings) -> None:
        body = Body(document, _FIELDS, {})
        super().__init__(body, size, settings)
        self._base64 = body.word("encoding_format", ("float", "base64")) == "base64"
        self._dimensions = body.integer("dimensions")
        given = body.get("input")
        if type(given) is str:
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
        items = self._as_base64(vectors) if self._base64 else self._as_floats(vectors)
        tokens = self.prompt_tokens
        usage = b"" if tokens is None else _USAGE % (tokens, tokens)
        name, version = orjson.dumps(self.encoder.model.name), orjson.dumps(reply.version)
        return Encoded([_REPLY % (b",".join(items), name, version, usage)])

    def _as_floats(self, vectors: Array) -> list[bytes]:
        items = []
        for index in range(len(vectors)):
            stop_if_abandoned()
            text = orjson.dumps(vectors[index], option=orjson.OPT_SERIALIZE_NUMPY)
            if b"n" in text:  # orjson writes null for whatever is not finite
                self.refuse_if_not_finite(vectors)
            items.append(_ITEM % (index, text))
        return items

    def _as_base64(self, vectors: Array) -> list[bytes]:
        if vectors.itemsize != 4:
            with np.errstate(over="ignore"):
                vectors = vectors.astype(np.float32)
        self.refuse_if_not_finite(vectors)
        return [
            _BASE64_ITEM % (index, b2a_base64(vectors[index].data, newline=False))
            for index in range(len(vectors))
        ]
