"""The part of an inference route that is the same for every HTTP front end."""

import re
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable
from typing import ClassVar

from gateway.context import RequestContext
from gateway.errors import GatewayError, HungUp
from gateway.frontends.http.body import declared_length, read_body
from gateway.frontends.http.events import EventStream
from gateway.frontends.http.exchange import JSON, HttpExchange
from gateway.frontends.http.headers import read_request_headers, server_timing
from gateway.pipeline import lifecycle
from gateway.pipeline.codec import Encoded
from gateway.pipeline.downstream import Downstream
from gateway.pipeline.services import Services
from gateway.tensors.tensor import Buffer


class HttpInference(Downstream):
    """One POST to an inference route. A subclass sets `path` and `route`, and parses the body."""

    path: ClassVar[re.Pattern[str]]

    def __init__(self, services: Services, exchange: HttpExchange, match: re.Match[str]) -> None:
        settings = exchange.settings
        self.services = services
        self.exchange = exchange
        self.match = match
        self.context = context = RequestContext(exchange.request_id, settings, services.budget)
        context.authorization = exchange.headers.get(b"authorization", b"")
        context.traceparent = exchange.traceparent()
        context.stalls_at = context.arrived + settings.limits.upload_timeout_ms / 1000
        self._events: EventStream | None = None

    def serve(self) -> Awaitable[None]:
        return lifecycle.serve(self.services, self.context, self)

    @abstractmethod
    def read_url(self) -> tuple[str, str]:
        """The model and version that the URL names. Either may be empty."""

    def read_headers(self) -> tuple[str, str]:
        read_request_headers(self.exchange, self.context)
        return self.read_url()

    def header_values(self, name: str) -> list[bytes]:
        wanted = name.encode()
        return [value for found, value in self.exchange.scope["headers"] if found == wanted]

    def body_size(self) -> int:
        return declared_length(self.exchange)

    async def read_body(self) -> list[Buffer]:
        size = self.context.claim.size
        binary = self.parse_work(size) < size
        return await read_body(self.exchange, self.context, self.services.cpu.parsing, binary)

    def watch_for_hang_up(self) -> None:
        self.exchange.on_hang_up(self._hung_up)

    def _hung_up(self) -> None:
        self.context.interrupt(HungUp())

    async def send_events(self, responses: AsyncIterator[Encoded], named: bool) -> None:
        """Streams the responses as server-sent events."""
        # Wait for the first response before sending 200, so that an early error gets its status.
        first = await anext(responses, None)
        self._events = EventStream(self.exchange, named)
        await self._events.run(first, responses, [server_timing(self.context.spent())])

    async def finish(self, reply: Encoded | None, error: GatewayError | None) -> None:
        exchange = self.exchange
        exchange.on_hang_up(None)
        timing = server_timing(self.context.seconds_by_stage)
        if reply:
            await exchange.reply(200, [*(reply.headers or [JSON]), timing], reply.chunks)
        elif error and self._events and exchange.started:
            await self._events.fail(error)
        elif error:
            await exchange.refuse(error, [timing])
