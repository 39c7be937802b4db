"""POST /infer: reads the URL, picks the body's format, and streams or collects responses."""

import re
from collections.abc import AsyncIterator

from gateway.errors import InvalidRequest, TooLarge, nearest, quoted
from gateway.frontends.http.body import joined
from gateway.frontends.http.inference import HttpInference
from gateway.frontends.infer import multipart
from gateway.frontends.infer.codec import InferCodec, file_body, form_body
from gateway.pipeline.codec import Codec, Encoded
from gateway.tensors import fields, json_body
from gateway.tensors.model import Model
from gateway.tensors.tensor import Buffer

_QUERY = ("model", "version", "timeout_ms")
_FILE_TYPES = ("image/", "audio/", "video/", "application/octet-stream", "application/x-npy")


class Infer(HttpInference):
    path = re.compile("/infer/?")
    route = "/infer"
    body_may_set_deadline = True

    def read_url(self) -> tuple[str, str]:
        given: dict[str, str] = {}
        for key, value in self.exchange.query():
            if key not in _QUERY:
                raise InvalidRequest(
                    f"unknown query parameter {quoted(key)}; {nearest(key, _QUERY)}"
                )
            if key == "timeout_ms":
                self.context.deadline.state(fields.read_timeout(value, "timeout_ms"))
            elif given.setdefault(key, value) != value:
                raise InvalidRequest(f"the URL gives {key} twice; keep one")
        self._model = given.get("model", "").strip()
        self._version = fields.read_version(given.get("version"))
        return self._model, self._version

    def parse(self, body: list[Buffer]) -> Codec:
        limits = self.context.settings.limits
        data = joined(body)
        content_type = self.exchange.header(b"content-type")
        is_file = content_type.lower().startswith(_FILE_TYPES)
        if content_type.lower().startswith("multipart/form-data"):
            parts = multipart.read_parts(data, content_type, limits.max_parts)
            document = form_body(parts, limits.max_json_values)
        elif is_file and self._model:
            document = file_body(data)
        elif is_file and not data[:64].lstrip().startswith(b"{"):
            raise InvalidRequest("to send a file as the body, name the model: /infer?model=NAME")
        else:
            text = data or (b"{}" if self._model else b"")
            document = json_body.parse(text, limits.max_json_values)
        query = {"model": self._model, "version": self._version}
        return InferCodec(document, query, len(data), limits.max_json_values)

    def wants_stream(self, model: Model) -> bool:
        return model.decoupled or self._accepts_events()

    def _accepts_events(self) -> bool:
        return "text/event-stream" in self.exchange.header(b"accept").lower()

    async def stream(self, responses: AsyncIterator[Encoded]) -> Encoded | None:
        if not self._accepts_events():
            return await self._collect(responses)
        await self.send_events(responses, named=True)
        return None

    async def _collect(self, responses: AsyncIterator[Encoded]) -> Encoded:
        claim, limit = self.context.claim, int(self.context.settings.limits.max_collected_bytes)
        claimed, body = claim.size, bytearray()
        async for response in responses:
            body += b"".join([b"," if body else b"", *response.chunks])
            if len(body) > limit:
                raise TooLarge(
                    f"the responses are larger than {limit} bytes (limits.max_collected_bytes); "
                    "stream them with Accept: text/event-stream"
                )
            claim.grow(claimed + len(body))
        return Encoded([b'{"responses":[', memoryview(body), b"]}"])
