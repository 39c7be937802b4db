"""The inference routes: each picks its codec, and counts its tenant's tokens."""

import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any, Generic, TypeVar

from gateway.config.settings import Settings
from gateway.errors import GatewayError, TooLarge
from gateway.frontends.http.body import joined
from gateway.frontends.http.inference import HttpInference
from gateway.frontends.openai import document
from gateway.frontends.openai.codec import TextCodec
from gateway.frontends.openai.completions import ChatCodec, CompletionCodec
from gateway.frontends.openai.embeddings import EmbeddingsCodec
from gateway.frontends.openai.generation import GenerationCodec
from gateway.frontends.openai.rerank import RerankCodec
from gateway.pipeline.codec import Codec, Encoded
from gateway.tensors.model import Model
from gateway.tensors.tensor import Buffer

C = TypeVar("C", bound=TextCodec)


class _TextRoute(HttpInference, Generic[C]):
    new_codec: Callable[[Any, int, Settings], C]
    codec: C

    def read_url(self) -> tuple[str, str]:
        return "", ""

    def parse(self, body: list[Buffer]) -> Codec:
        data, settings = joined(body), self.context.settings
        given = document.parse(data, settings.limits.max_json_values)
        self.codec = self.new_codec(given, len(data), settings)
        return self.codec

    async def finish(self, reply: Encoded | None, error: GatewayError | None) -> None:
        if self.context.progress.answered or not error:
            self._count_tokens()
        self.__dict__.pop("codec", None)  # frees the texts while a slow caller reads the reply
        await super().finish(reply, error)

    def _count_tokens(self) -> None:
        context, codec = self.context, self.codec
        for kind, count in ("prompt", codec.prompt_tokens), ("completion", codec.completion_tokens):
            if count:
                labels = context.tenant.name, context.target.name, kind
                self.services.metrics.tenant_tokens.add(*labels, amount=count)


class Embeddings(_TextRoute[EmbeddingsCodec]):
    path = re.compile("/v1/embeddings/?")
    route = "/v1/embeddings"
    new_codec = EmbeddingsCodec


class Rerank(_TextRoute[RerankCodec]):
    path = re.compile("/v[12]/rerank/?")
    route = "/v1/rerank"
    new_codec = RerankCodec


class _Generation(_TextRoute[GenerationCodec]):
    def wants_stream(self, model: Model) -> bool:
        return True

    async def stream(self, responses: AsyncIterator[Encoded]) -> Encoded | None:
        """It stops reading at a stop string, and the pipeline then cancels the generation."""
        if not self.codec.streams:
            self.context.deadline.cover_stream()  # the model may stream all the same
            return await self._collect(responses)
        async with contextlib.aclosing(self._chunks(responses)) as chunks:
            await self.send_events(chunks, named=False)
        return None

    async def _chunks(self, responses: AsyncIterator[Encoded]) -> AsyncGenerator[Encoded, None]:
        codec, first = self.codec, True
        async for response in responses:
            if (text := str(response.chunks[0], "utf-8")) or first:
                yield codec.chunk(text, first)
            first = False
            if codec.text.stopped:
                break
        if (text := codec.end()) or first:
            yield codec.chunk(text, first)
        await self._count_completion()
        yield codec.chunk("", last=True)
        if usage := codec.usage_chunk():
            yield usage
        yield Encoded([b"[DONE]"])

    async def _collect(self, responses: AsyncIterator[Encoded]) -> Encoded:
        claim, limit = self.context.claim, int(self.context.settings.limits.max_collected_bytes)
        codec, claimed, text = self.codec, claim.size, bytearray()
        async for response in responses:
            text += response.chunks[0]
            if len(text) > limit:
                raise TooLarge(
                    f"the answer is larger than {limit} bytes (limits.max_collected_bytes); "
                    'send "stream": true'
                )
            claim.grow(claimed + len(text))
            if codec.text.stopped:
                break
        whole = text.decode() + codec.end()
        await self._count_completion()
        return codec.whole(whole)

    def _count_completion(self) -> Awaitable[None]:
        return self.services.cpu.encoding.run(self.codec.counting_work, self.codec.count_completion)

    async def finish(self, reply: Encoded | None, error: GatewayError | None) -> None:
        if error and self.context.progress.answered:  # what the model wrote until then counts too
            await self._count_completion()
        await super().finish(reply, error)


class Completions(_Generation):
    path = re.compile("/v1/completions/?")
    route = "/v1/completions"
    new_codec = CompletionCodec


class Chat(_Generation):
    path = re.compile("/v1/chat/completions/?")
    route = "/v1/chat/completions"
    new_codec = ChatCodec
