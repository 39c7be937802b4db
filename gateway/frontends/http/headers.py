"""The headers that every inference route reads and writes."""

from gateway.admission.entry import Priority
from gateway.context import RequestContext
from gateway.errors import InvalidRequest, quoted
from gateway.frontends.http.exchange import RequestHeaders
from gateway.tensors import fields

_PRIORITIES = {b"high": Priority.HIGH, b"normal": Priority.NORMAL, b"low": Priority.LOW}
_TIMING = b"decode;dur=%.2f, queue;dur=%.2f, triton;dur=%.2f, encode;dur=%.2f"


def read_request_headers(exchange: RequestHeaders, context: RequestContext) -> None:
    if b"x-timeout-ms" in exchange.headers:
        context.state_timeout(stated_timeout(exchange))
    if word := exchange.headers.get(b"x-priority", b"").strip().lower():
        if word not in _PRIORITIES:
            given = quoted(exchange.header(b"x-priority"))
            raise InvalidRequest(f"X-Priority must be high, normal or low, not {given}")
        context.priority = _PRIORITIES[word]
    if b"x-routing-key" in exchange.headers:
        context.routing_key = exchange.headers[b"x-routing-key"].strip()


def stated_timeout(exchange: RequestHeaders) -> float:
    """The shortest X-Timeout-Ms, in seconds. There may be several, if a proxy added its own."""
    lines = [value for name, value in exchange.lines if name == b"x-timeout-ms"]
    stated = b", ".join(lines).decode("latin-1").split(", ")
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
