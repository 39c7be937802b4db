"""Calls between two of a gateway's processes, over a Unix socket.

Values travel as pickles. So a socket becomes a `Peer` only once `rendezvous.py` has vouched for it.
"""

import asyncio
import logging
import pickle
import struct
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar, cast

from gateway.errors import GatewayError
from gateway.runtime.background import BackgroundTasks

P = ParamSpec("P")
R = TypeVar("R")

_LENGTH = struct.Struct("<I")
_MAX_UNREAD = 256 * 2**20  # bytes; a peer that is further behind must connect again


@dataclass(frozen=True)
class Method(Generic[P, R]):
    name: str


class Handlers(dict[str, Callable[..., Any]]):
    def add(self, method: Method[P, R], handler: Callable[P, R | Awaitable[R]]) -> None:
        self[method.name] = handler


class PeerLost(Exception):
    """The call may or may not have been carried out."""


class Peer(asyncio.Protocol):
    """Messages arrive in order. A handler that is a coroutine ends with the connection."""

    def __init__(self, handlers: Handlers, before_answer: Callable[[], None] = lambda: None):
        """`before_answer` runs when such a handler has ended."""
        self.heard = False  # its owner resets this, to notice a silence
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._handlers, self._before_answer = handlers, before_answer
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._asked = 0
        self._received = bytearray()
        self._to_send: list[bytes] = []
        self._background = BackgroundTasks()

    def tell(self, method: Method[P, Any], *arguments: P.args, **_: P.kwargs) -> None:
        self.send(framed(method, arguments))

    async def ask(self, method: Method[P, R], *arguments: P.args, **_: P.kwargs) -> R:
        """Raises the handler's GatewayError, or PeerLost."""
        if self.closed.done():
            raise PeerLost
        self._asked = number = self._asked + 1
        answer = self._waiting[number] = self.closed.get_loop().create_future()
        self.send(_frame(method.name, number, arguments))
        try:
            return cast(R, await answer)
        finally:
            del self._waiting[number]

    def give_up(self) -> None:
        """Stops waiting for the answers that are due."""
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(PeerLost())

    def send(self, frame: bytes) -> None:
        if not self._to_send:  # one write for each turn of the loop wakes the peer only once
            self.closed.get_loop().call_soon(self._write)
        self._to_send.append(frame)

    def close(self) -> None:
        self._write()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, _: Exception | None) -> None:
        self.closed.set_result(None)
        self.give_up()
        self._background.cancel()

    def data_received(self, data: bytes) -> None:
        self.heard, received = True, self._received
        received += data
        while len(received) >= _LENGTH.size:
            if len(received) < (end := _LENGTH.size + _LENGTH.unpack_from(received)[0]):
                break
            message = received[_LENGTH.size : end]
            del received[:end]
            self._take(*pickle.loads(message))

    def _write(self) -> None:
        frames, self._to_send = self._to_send, []
        if frames and not self._transport.is_closing():
            self._transport.write(b"".join(frames))
            if self._transport.get_write_buffer_size() > _MAX_UNREAD:
                self._transport.abort()

    def _take(self, name: str, number: int, content: Any) -> None:
        if not name:
            if (answer := self._waiting.get(number)) and not answer.done():
                failed = isinstance(content, GatewayError)
                (answer.set_exception if failed else answer.set_result)(content)
            return
        try:
            result = self._handlers[name](*content)
        except Exception as error:
            result = _for_the_asker(error)
        if asyncio.iscoroutine(result):
            self._background.start(self._answer_later(number, result))
        elif number:
            self.send(_frame("", number, result))

    async def _answer_later(self, number: int, work: Awaitable[Any]) -> None:
        try:
            result = await work
        except Exception as error:
            result = _for_the_asker(error)
        self._before_answer()
        self.send(_frame("", number, result))


def framed(method: Method[..., Any], arguments: object) -> bytes:
    """For `Peer.send`, so that a message to many is pickled once."""
    return _frame(method.name, 0, arguments)


def _frame(name: str, number: int, content: object) -> bytes:
    """An answer has no name, and a message that wants none has the number 0."""
    message = pickle.dumps((name, number, content), pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(message)) + message


def _for_the_asker(error: Exception) -> GatewayError:
    if isinstance(error, GatewayError):
        return error
    logging.getLogger("gateway").error("a call between processes failed", exc_info=error)
    return GatewayError("the gateway has a bug; please report it, with its log")
