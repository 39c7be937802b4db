"""The headers that every route reads and writes. gRPC's metadata is read as headers too."""

import random
import re
from collections.abc import Hashable

from gateway.admission.priority import Priority
from gateway.context import RequestContext
from gateway.context.caller import Caller
from gateway.errors import GatewayError, InvalidRequest, quoted
from gateway.tensors import fields

Headers = list[tuple[bytes, bytes]]

_TOKEN = re.compile(rb"[A-Za-z0-9][\w.:/+=@-]{0,127}")
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(rb"[ -~]{1,2048}")
_PRIORITIES = {b"high": Priority.HIGH, b"normal": Priority.NORMAL, b"low": Priority.LOW}
_TIMING = b"decode;dur=%.2f, queue;dur=%.2f, triton;dur=%.2f, encode;dur=%.2f"


class RequestHeaders:
    """Names are in lower case."""

    def __init__(self, lines: Headers) -> None:
        self.lines = lines
        self.headers: dict[bytes, bytes] = dict(lines)
        given = self.headers.get(b"x-request-id")
        self.request_id = given.decode() if given and _TOKEN.fullmatch(given) else new_request_id()

    def header(self, name: bytes) -> str:
        return self.headers[name].decode("latin-1").strip() if name in self.headers else ""

    def values(self, name: bytes) -> list[bytes]:
        """Of every line with this name."""
        return [value for found, value in self.lines if found == name]

    def caller(self, request_id: str, peer: Hashable) -> Caller:
        """With what cannot be refused. `read_request_headers` adds the rest."""
        trace = self._trace_headers() if b"traceparent" in self.headers else ()
        return Caller(request_id, peer, self.headers.get(b"authorization", b""), trace)

    def _trace_headers(self) -> tuple[tuple[str, str], ...]:
        if not _TRACEPARENT.fullmatch(parent := self.headers[b"traceparent"]):
            return ()
        state = b",".join(self.values(b"tracestate")).replace(b"\t", b" ").strip()
        valid = [("tracestate", state.decode())] if _TRACESTATE.fullmatch(state) else []
        return ("traceparent", parent.decode()), *valid


def read_request_headers(exchange: RequestHeaders, context: RequestContext) -> None:
    if b"x-timeout-ms" in exchange.headers:
        context.deadline.state(stated_timeout(exchange))
    if word := exchange.headers.get(b"x-priority", b"").strip().lower():
        if word not in _PRIORITIES:
            given = quoted(exchange.header(b"x-priority"))
            raise InvalidRequest(f"X-Priority must be high, normal or low, not {given}")
        context.caller.priority = _PRIORITIES[word]
    if b"x-split-batch" in exchange.headers:
        given = b", ".join(exchange.values(b"x-split-batch")).decode("latin-1")
        words = {word.strip().lower() for word in given.split(",")}
        if words not in ({"true"}, {"false"}):
            raise InvalidRequest(f"X-Split-Batch must be true or false, not {quoted(given)}")
        context.caller.may_split = "true" in words
    if b"x-routing-key" in exchange.headers:
        context.caller.routing_key = exchange.headers[b"x-routing-key"].strip()


def stated_timeout(exchange: RequestHeaders) -> float:
    """The shortest X-Timeout-Ms, in seconds. There may be several, if a proxy added its own."""
    stated = b", ".join(exchange.values(b"x-timeout-ms")).decode("latin-1").split(", ")
    return min(fields.read_timeout(each, "X-Timeout-Ms") for each in stated)


def server_timing(seconds_by_stage: dict[str, float]) -> tuple[bytes, bytes]:
    spent = seconds_by_stage.get
    timing = _TIMING % (
        spent("decode", 0.0) * 1000,
        spent("queue", 0.0) * 1000,
        spent("triton", 0.0) * 1000,
        spent("encode", 0.0) * 1000,
    )
    if load := spent("load"):
        timing += b", load;dur=%.2f" % (load * 1000)
    return b"server-timing", timing


def new_request_id() -> str:
    return random.randbytes(16).hex()  # it is no secret, so it needs no secure source


def error_headers(error: GatewayError) -> Headers:
    if seconds := error.retry_after_seconds:
        return [(b"retry-after", b"%d" % seconds)]
    if error.status == 401:
        return [(b"www-authenticate", b"Bearer")]
    return []
