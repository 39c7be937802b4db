"""An HTTP request under uvicorn, gunicorn or any other ASGI server."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.types import Message, Receive, Scope, Send

from gateway.frontends.http.exchange import HttpExchange


class AsgiExchange(HttpExchange):
    _listener: asyncio.Task[None] | None = None

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(scope["headers"])
        self.scope, self._receive, self._send = scope, receive, send
        self.method, self.http_version = scope["method"], scope["http_version"]
        self.path = scope["path"].removeprefix(scope.get("root_path", ""))
        self.query_string, self.state = scope["query_string"], scope["state"]
        self.peer = tuple(scope.get("client") or ())

    def receive(self) -> Awaitable[Message]:
        return self._receive()

    def send(self, message: Message) -> Awaitable[None]:
        if isinstance(message.get("body"), memoryview):
            # The server cannot be made to let go of a view, which keeps the whole reply.
            message["body"] = bytes(message["body"])
        return self._send(message)

    def on_hang_up(self, notify: Callable[[], None] | None) -> None:
        if notify:
            self._listener = asyncio.create_task(self._listen(notify))
        elif self._listener:
            self._listener.cancel()

    async def _listen(self, notify: Callable[[], None]) -> None:
        if (await self.receive())["type"] == "http.disconnect":
            notify()
