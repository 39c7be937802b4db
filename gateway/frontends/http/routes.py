"""The inference routes: which one a path names, and how each reads its body."""

import enum
import re
from dataclasses import dataclass

from gateway.config.settings import Limits
from gateway.context import RequestContext
from gateway.errors import InvalidRequest, nearest, quoted
from gateway.frontends.http.exchange import HttpExchange
from gateway.frontends.infer import codec as simple
from gateway.frontends.infer import multipart
from gateway.frontends.infer.codec import InferCodec
from gateway.frontends.kserve.codec import V2Codec
from gateway.frontends.kserve.generate import GenerateCodec
from gateway.pipeline.codec import Codec
from gateway.tensors import fields, json_body
from gateway.tensors.tensor import Buffer

_V2 = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/(infer|generate|generate_stream)/?")
_QUERY = ("model", "version", "timeout_ms")
_FILE_TYPES = ("image/", "audio/", "video/", "application/octet-stream", "application/x-npy")


class Action(enum.StrEnum):
    SIMPLE = "simple"  # POST /infer; the others are named by the end of their v2 path
    V2_INFER = "infer"
    GENERATE = "generate"
    GENERATE_STREAM = "generate_stream"


_ACTIONS = {action.value: action for action in Action}


@dataclass(slots=True)
class Route:
    action: Action
    model: str = ""
    version: str = ""
    json_length: int | None = None  # where binary tensors follow the JSON

    @classmethod
    def match(cls, path: str) -> "Route | None":
        if path in ("/infer", "/infer/"):
            return cls(Action.SIMPLE)
        found = _V2.fullmatch(path)
        return cls(_ACTIONS[found[3]], found[1], found[2] or "") if found else None

    @property
    def simple(self) -> bool:
        return self.action is Action.SIMPLE

    @property
    def template(self) -> str:
        return "/infer" if self.simple else f"/v2/models/{{name}}/{self.action}"

    def read_head(self, exchange: HttpExchange, context: RequestContext) -> None:
        if not self.simple:
            self.json_length = exchange.count_header(b"inference-header-content-length")
            self.version = self.version and fields.read_version(self.version)
            return
        given: dict[str, str] = {}
        for key, value in exchange.query():
            if key not in _QUERY:
                raise InvalidRequest(
                    f"unknown query parameter {quoted(key)}; {nearest(key, _QUERY)}"
                )
            if key == "timeout_ms":
                context.state_timeout(fields.read_timeout(value, "timeout_ms"))
            elif given.setdefault(key, value) != value:
                raise InvalidRequest(f"the URL gives {key} twice; keep one")
        self.model = given.get("model", "").strip()
        self.version = fields.read_version(given.get("version"))

    def parse(self, exchange: HttpExchange, chunks: list[Buffer], limits: Limits) -> Codec:
        max_values = limits.max_json_values
        if self.action is Action.V2_INFER:
            return V2Codec(self.model, self.version, chunks, self.json_length, max_values)
        body = b"".join(chunks)
        chunks[:] = [body]  # frees the pieces
        if not self.simple:
            return GenerateCodec(self.model, self.version, body, max_values)
        content_type = exchange.header(b"content-type")
        is_file = content_type.lower().startswith(_FILE_TYPES)
        if content_type.lower().startswith("multipart/form-data"):
            parts = multipart.read_parts(body, content_type, limits.max_parts)
            document = simple.form_body(parts, max_values)
        elif is_file and self.model:
            document = simple.file_body(body)
        elif is_file and not body[:64].lstrip().startswith(b"{"):
            raise InvalidRequest("to send a file as the body, name the model: /infer?model=NAME")
        else:
            document = json_body.parse(body or (b"{}" if self.model else b""), max_values)
        query = {"model": self.model, "version": self.version}
        return InferCodec(document, query, len(body), max_values)

    def parse_work(self, size: int) -> int:
        if self.json_length is not None and self.action is Action.V2_INFER:
            return self.json_length
        return size
