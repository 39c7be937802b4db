"""Serves one inference request over HTTP, from its headers to its last byte."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from gateway.admission.budget import ByteClaim
from gateway.admission.executor import AT_ONCE_BYTES
from gateway.context import RequestContext
from gateway.errors import (
    Bug,
    GatewayError,
    HungUp,
    InvalidRequest,
    ReplicaLost,
    TooLarge,
    Unavailable,
)
from gateway.frontends.http import compression
from gateway.frontends.http.body import declared_length, read_body
from gateway.frontends.http.events import EventStream
from gateway.frontends.http.exchange import JSON, Headers, HttpExchange
from gateway.frontends.http.routes import Action, Route
from gateway.pipeline.codec import Codec, Encoded
from gateway.pipeline.steps.record import Records
from gateway.tenants.keys import ApiKeys
from gateway.tensors.model import Model
from gateway.tensors.tensor import Buffer
from gateway.worker import Worker

_OCTETS = (b"content-type", b"application/octet-stream")
_TIMED = ("decode", "queue", "triton", "encode")


class InferenceRequest:
    def __init__(self, worker: Worker, exchange: HttpExchange, route: Route) -> None:
        settings = worker.settings
        self._worker = worker
        self._exchange = exchange
        self._route = route
        self._call = RequestContext(
            exchange.request_id, settings.timeout_ms / 1000, settings.max_timeout_ms / 1000
        )
        self._claim = ByteClaim(worker.budget)
        self._events: EventStream | None = None
        self._span: object = None

    async def serve(self, keys: ApiKeys, records: Records) -> None:
        context, exchange = self._call, self._exchange
        error = reply = None
        context.stalls_at = context.arrived + self._worker.settings.limits.upload_timeout_ms / 1000
        context.watch(self._worker.distant_calls)
        try:
            keys.require(exchange.headers.get(b"authorization", b""))
            reply = await self._respond()
        except GatewayError as failure:
            error = failure.with_traceback(None)  # its frames hold the body
        except asyncio.CancelledError:
            error = context.interruption or _cut_short(context)
        except Exception as bug:
            error = Bug(bug)
        context.unwatch()
        exchange.on_hang_up(None)
        spent = context.spent()
        records.add(context, spent, error)
        if self._span and self._worker.tracing:
            status, code = (error.status, error.code) if error else (200, "ok")
            self._worker.tracing.end(self._span, context, status, code)
        try:
            self._claim.settle(sum(map(len, reply[1])) if reply else 0)
            if reply:
                await exchange.reply(200, [*reply[0], _server_timing(spent)], reply[1])
            elif error and self._events and exchange.started:
                await self._events.fail(error)
            elif error:
                await exchange.refuse(error, [_server_timing(spent)])
        finally:
            self._claim.settle(0)

    async def _respond(self) -> tuple[Headers, list[Buffer]] | None:
        """None if the reply has been streamed."""
        context, route, inference = self._call, self._route, self._worker.inference
        model, codec = await self._receive()
        self._exchange.on_hang_up(self._hung_up)
        context.check()
        as_events = route.action is Action.GENERATE_STREAM or (
            route.simple and "text/event-stream" in self._exchange.header(b"accept").lower()
        )
        if as_events or (model.decoupled and route.simple):
            async with contextlib.aclosing(
                inference.stream(context, model, codec, self._claim)
            ) as each:
                if not as_events:
                    return [JSON], await self._collect(each)
                first = await anext(each, None)  # an error up to here has its proper status
                heartbeat = self._worker.settings.heartbeat_ms / 1000
                self._events = EventStream(self._exchange, route.simple, heartbeat)
                await self._events.run(first, each, [_server_timing(context.spent())])
            return None
        if model.decoupled and route.action is Action.V2_INFER:
            raise InvalidRequest(
                f'model "{model.name}" has a decoupled transaction policy, which this route cannot '
                "serve; use generate_stream or POST /infer"
            )
        return await self._package(await inference.answer(context, model, codec, self._claim))

    async def _receive(self) -> tuple[Model, Codec]:
        context, exchange, route, worker = self._call, self._exchange, self._route, self._worker
        limits, inference = worker.settings.limits, worker.inference
        exchange.read_into(context)
        if worker.tracing:
            self._span = worker.tracing.begin(context, route.template)
        route.read_head(exchange, context)
        model = await inference.find(context, route.model, route.version) if route.model else None
        size = declared_length(exchange, limits)
        # Only the body of /infer can still lengthen a deadline.
        settled = model if context.stated or not route.simple else None
        if settled:
            inference.screen(context, settled, route.parse_work(size))
        self._claim.assign(context.model, context.priority)
        self._claim.grow(size)
        binary = route.parse_work(size) < size
        chunks = await read_body(exchange, context, self._claim, limits, worker.cpu.parsing, binary)
        work = route.parse_work(self._claim.size)
        if settled and work >= AT_ONCE_BYTES:  # others may have got ahead during the upload
            inference.screen(context, settled, work)
        codec = await worker.cpu.parsing.run(work, route.parse, exchange, chunks, limits)
        if codec.timeout:
            context.state_timeout(codec.timeout)
        if model is None or codec.version != route.version:
            model = await inference.find(context, codec.model, codec.version)
            self._claim.assign(context.model, context.priority)
        return model, codec

    def _hung_up(self) -> None:
        self._call.interrupt(HungUp())

    async def _collect(self, responses: AsyncIterator[Encoded]) -> list[Buffer]:
        limit = int(self._worker.settings.limits.max_collected_bytes)
        claimed, body = self._claim.size, bytearray()
        async for response in responses:
            body += b"".join([b"," if body else b"", *response.chunks])
            if len(body) > limit:
                raise TooLarge(
                    f"the responses are larger than {limit} bytes (limits.max_collected_bytes); "
                    "stream them with Accept: text/event-stream"
                )
            self._claim.grow(claimed + len(body))
        return [b'{"responses":[', memoryview(body), b"]}"]

    async def _package(self, encoded: Encoded) -> tuple[Headers, list[Buffer]]:
        headers, chunks = [JSON], encoded.chunks
        if encoded.json_length is not None:
            headers = [_OCTETS, (b"inference-header-content-length", b"%d" % encoded.json_length)]
        compressible = self._route.action is Action.V2_INFER
        accepted = compressible and self._exchange.header(b"accept-encoding")
        if accepted and (coding := compression.reply_coding(accepted)):
            work = 8 * sum(map(len, chunks))
            chunks = await self._worker.cpu.encoding.run(work, compression.deflate, chunks, coding)
            headers += [(b"content-encoding", coding.encode()), (b"vary", b"accept-encoding")]
        return headers, chunks


def _cut_short(context: RequestContext) -> GatewayError:
    """The server cancels what is left when its time to shut down is over."""
    why = "the gateway shut down (shutdown.timeout_ms)"
    if context.sent:
        return ReplicaLost(
            f"{why} before Triton answered, so it may have run; retry if that is safe"
        )
    return Unavailable(f"{why} before the request could run; retry")


def _server_timing(spent: dict[str, float]) -> tuple[bytes, bytes]:
    times = tuple([spent.get(stage, 0.0) * 1000 for stage in _TIMED])
    return (
        b"server-timing",
        b"decode;dur=%.2f, queue;dur=%.2f, triton;dur=%.2f, encode;dur=%.2f" % times,
    )
