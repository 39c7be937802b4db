"""The part of an inference route that is the same for every HTTP front end."""

import asyncio
import re
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable
from typing import ClassVar

from gateway.admission.budget import TINY
from gateway.admission.transfers import Transfer
from gateway.context import RequestContext
from gateway.errors import GatewayError, HungUp
from gateway.frontends.http.body import declared_length, read_body
from gateway.frontends.http.events import EventStream
from gateway.frontends.http.exchange import JSON, HttpExchange
from gateway.frontends.http.headers import Headers, read_request_headers, server_timing
from gateway.pipeline import lifecycle
from gateway.pipeline.codec import Encoded
from gateway.pipeline.downstream import Downstream
from gateway.pipeline.services import Services
from gateway.tensors.tensor import Buffer


class HttpInference(Downstream):
    """One POST to an inference route. A subclass sets `path` and `route`, and parses the body."""

    path: ClassVar[re.Pattern[str]]

    def __init__(self, services: Services, exchange: HttpExchange, match: re.Match[str]) -> None:
        self.services = services
        self.exchange = exchange
        self.match = match
        caller = exchange.caller(exchange.request_id, exchange.peer)
        self.context = RequestContext(caller, exchange.settings, services.budget)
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
        return self.exchange.values(name.encode())

    def body_size(self) -> int:
        return declared_length(self.exchange)

    async def read_body(self) -> list[Buffer]:
        exchange, size = self.exchange, self.context.claim.size
        if b"content-encoding" not in exchange.headers and (body := exchange.whole_body()):
            exchange.body_read = True
            self.context.progress.enter("decode")
            return [body]
        binary = self.parse_work(size) < size
        transfers, executor = self.services.budget.transfers, self.services.cpu.parsing
        return await read_body(exchange, self.context, transfers, executor, binary)

    def watch_for_hang_up(self) -> None:
        self.exchange.on_hang_up(self._hung_up)

    def _hung_up(self) -> None:
        self.context.deadline.interrupt(HungUp())

    async def send_events(self, responses: AsyncIterator[Encoded], named: bool) -> None:
        """Streams the responses as server-sent events."""
        # Wait for the first response before sending 200, so that an early error gets its status.
        first = await anext(responses, None)
        self._events = EventStream(self.exchange, named, self._download)
        await self._events.run(first, responses, [server_timing(self.context.progress.spent())])

    def _download(self, writing: Awaitable[None], size: int) -> Awaitable[None]:
        """Awaits `writing`, which writes `size` bytes. Raises HungUp if the reader is dropped."""
        return writing if self.context.claim.total <= TINY else self._watch_reader(writing, size)

    async def _watch_reader(self, writing: Awaitable[None], size: int) -> None:
        exchange, before = self.exchange, self.exchange.written

        def moved() -> int:
            return exchange.written - before - exchange.unread()

        def drop() -> None:
            self.services.metrics.dropped_replies.add(self.context.target.name)
            if not exchange.abort():
                limit.reschedule(0)  # the server closes a connection whose reply is unfinished

        try:
            async with asyncio.timeout(None) as limit:
                with self.services.budget.transfers.watch(
                    Transfer(self.context.claim, moved, drop, size)
                ):
                    await writing
        except TimeoutError:
            raise HungUp() from None

    def span_attributes(self, error: GatewayError | None) -> dict[str, object]:
        scope = self.exchange.scope
        found: dict[str, object] = {
            "http.request.method": "POST",
            "http.route": self.route,
            # Also for an error inside a stream, which follows a 200.
            "http.response.status_code": error.status if error else 200,
            "url.path": scope["path"],
            "url.scheme": scope["scheme"],
            "network.protocol.version": self.exchange.http_version,
        }
        if scope.get("client"):
            found["client.address"] = scope["client"][0]
        if agent := self.exchange.header(b"user-agent"):
            found["user_agent.original"] = agent[:256]
        return found | ({"error.type": str(error.status)} if error and error.status >= 500 else {})

    def error_headers(self, error: GatewayError) -> Headers:
        """Beside those that every route sends."""
        return []

    async def finish(self, reply: Encoded | None, error: GatewayError | None) -> None:
        exchange = self.exchange
        exchange.on_hang_up(None)
        timing = server_timing(self.context.progress.seconds)
        if reply:
            writing = exchange.reply(200, [*(reply.headers or [JSON]), timing], reply.chunks)
            try:
                if writing:
                    await self._download(writing, self.context.claim.reply)
            except HungUp:
                return
        elif error and self._events and exchange.started:
            if not isinstance(error, HungUp):
                await self._events.fail(error)
        elif error:
            await exchange.refuse(error, [timing, *self.error_headers(error)])
