"""The KServe v2 routes that run a model: infer, generate and generate_stream."""

import re
from collections.abc import AsyncIterator

from gateway.errors import GatewayError, InvalidRequest, ModelError
from gateway.frontends.http import compression
from gateway.frontends.http.body import joined
from gateway.frontends.http.exchange import JSON
from gateway.frontends.http.inference import HttpInference
from gateway.frontends.kserve.codec import V2Codec
from gateway.frontends.kserve.generate import GenerateCodec
from gateway.pipeline.codec import Codec, Encoded
from gateway.tensors import fields
from gateway.tensors.model import Model
from gateway.tensors.tensor import Buffer

_MODEL = r"/v2/models/([^/]+)(?:/versions/([^/]+))?"
# What Triton's HTTP port answers when a model gives its error one of these gRPC statuses.
_MODELS_OWN_STATUSES = {
    "NOT_FOUND": 404,
    "UNAVAILABLE": 503,
    "UNIMPLEMENTED": 501,
    "ALREADY_EXISTS": 400,
    "CANCELLED": 400,
    "UNKNOWN": 400,
}


class _ModelRoute(HttpInference):
    def read_url(self) -> tuple[str, str]:
        # The length of the JSON, where binary tensors follow it.
        self._json_length = self.exchange.count_header(b"inference-header-content-length")
        self._model, self._version = self.match[1], fields.read_version(self.match[2])
        return self._model, self._version

    def present(self, error: GatewayError) -> GatewayError:
        if isinstance(error, ModelError):
            error.status = _MODELS_OWN_STATUSES.get(error.model_status, error.status)
        return error


class V2Infer(_ModelRoute):
    path = re.compile(f"{_MODEL}/infer/?")
    route = "/v2/models/{name}/infer"

    def parse_work(self, size: int) -> int:
        return size if self._json_length is None else self._json_length

    def parse(self, body: list[Buffer]) -> Codec:
        max_values = self.context.settings.limits.max_json_values
        return V2Codec(self._model, self._version, body, self._json_length, max_values)

    def wants_stream(self, model: Model) -> bool:
        if model.decoupled:
            raise InvalidRequest(
                f'model "{model.name}" has a decoupled transaction policy, which this route cannot '
                "serve; use generate_stream or POST /infer"
            )
        return False

    async def compress(self, reply: Encoded) -> Encoded:
        accepted = self.exchange.header(b"accept-encoding")
        coding = accepted and compression.reply_coding(accepted)
        if not (coding and compression.pays(reply.chunks, reply.size, accepted)):
            return reply
        executor, work = self.services.cpu.encoding, 8 * reply.size
        chunks = await executor.run(work, compression.deflate, reply.chunks, coding)
        more = [(b"content-encoding", coding.encode()), (b"vary", b"accept-encoding")]
        return Encoded(chunks, [*(reply.headers or [JSON]), *more])


class Generate(_ModelRoute):
    path = re.compile(f"{_MODEL}/generate/?")
    route = "/v2/models/{name}/generate"

    def parse(self, body: list[Buffer]) -> Codec:
        max_values = self.context.settings.limits.max_json_values
        return GenerateCodec(self._model, self._version, joined(body), max_values)


class GenerateStream(Generate):
    path = re.compile(f"{_MODEL}/generate_stream/?")
    route = "/v2/models/{name}/generate_stream"

    def wants_stream(self, model: Model) -> bool:
        return True

    async def stream(self, responses: AsyncIterator[Encoded]) -> None:
        await self.send_events(responses, named=False)
