"""The inference routes: each picks its codec, and counts its tenant's tokens."""

import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any, Generic, TypeVar

from gateway.config.settings import Settings
from gateway.errors import GatewayError, TooLarge
from gateway.frontends.http.body import joined
from gateway.frontends.http.headers import Headers
from gateway.frontends.http.inference import HttpInference
from gateway.frontends.openai import document
from gateway.frontends.openai.chat import ChatCodec
from gateway.frontends.openai.codec import TextCodec
from gateway.frontends.openai.completions import CompletionCodec
from gateway.frontends.openai.embeddings import EmbeddingsCodec
from gateway.frontends.openai.generation import GenerationCodec
from gateway.frontends.openai.rerank import RerankCodec
from gateway.pipeline.codec import Codec, Encoded
from gateway.tensors.model import Model
from gateway.tensors.tensor import Buffer

C = TypeVar("C", bound=TextCodec)
T = TypeVar("T")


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

    def span_attributes(self, error: GatewayError | None) -> dict[str, object]:
        found = self.codec.span_attributes() if hasattr(self, "codec") else {}
        found["response.model"] = self.context.target.name if not error else None
        own = {f"gen_ai.{name}": value for name, value in found.items() if value is not None}
        return super().span_attributes(error) | own

    def error_headers(self, error: GatewayError) -> Headers:
        """OpenAI's clients send a request twice more after any 5xx, unless they are told not to."""
        context = self.context
        ran = error.status == 502
        model = self.services.cluster.known(context.target.name) if ran else None
        if error.status == 504 or (model and not context.settings.allows_retry(model.names)):
            return [(b"x-should-retry", b"false")]
        return []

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
        codec, claimed, first = self.codec, self.context.claim.size, True
        async for response in responses:
            if held := codec.held:
                self._hold(claimed, held, 'lower "max_tokens"')
            if (text := str(response.chunks[0], "utf-8")) or first:
                yield codec.chunk(text, first)
            first = False
            if codec.answer.stopped:
                break
        if (text := await self._at_the_end(codec.end)) or first:
            yield codec.chunk(text, first)
        for chunk in codec.last_chunks():
            yield chunk
        yield Encoded([b"[DONE]"])

    async def _collect(self, responses: AsyncIterator[Encoded]) -> Encoded:
        codec, claimed, text = self.codec, self.context.claim.size, bytearray()
        async for response in responses:
            text += response.chunks[0]
            self._hold(claimed, len(text) + codec.held, 'send "stream": true')
            if codec.answer.stopped:
                break
        return codec.whole(text.decode() + await self._at_the_end(codec.end))

    def _hold(self, claimed: int, size: int, cure: str) -> None:
        if size > (limit := int(self.context.settings.limits.max_collected_bytes)):
            raise TooLarge(
                f"the answer is larger than {limit} bytes (limits.max_collected_bytes); {cure}"
            )
        self.context.claim.grow(claimed + size)

    def _at_the_end(self, job: Callable[[], T]) -> Awaitable[T]:
        return self.services.cpu.encoding.run(self.codec.ending_work, job)

    def present(self, error: GatewayError) -> GatewayError:
        return self.codec.as_callers_fault(error) if self.context.progress.sent else error

    async def finish(self, reply: Encoded | None, error: GatewayError | None) -> None:
        if error and self.context.progress.answered:  # what the model wrote until then counts too
            await self._at_the_end(self.codec.count_completion)
        await super().finish(reply, error)


class Completions(_Generation):
    path = re.compile("/v1/completions/?")
    route = "/v1/completions"
    new_codec = CompletionCodec


class Chat(_Generation):
    path = re.compile("/v1/chat/completions/?")
    route = "/v1/chat/completions"
    new_codec = ChatCodec
