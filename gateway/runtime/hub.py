"""The coordinator's end of its links. It sends the board's changes, and notices silent workers."""

import asyncio
import contextlib
import math
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.runtime import rendezvous
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.board import Board, Rows
from gateway.runtime.link import (
    CATCH_UP,
    CHANGES,
    HEARTBEAT,
    HELLO,
    NEWCOMER_WAITS,
    PING,
    SILENT_AFTER,
    WELCOME,
)
from gateway.runtime.messages import Handlers, Method, Peer, PeerLost, framed
from gateway.runtime.setup import GENERATION, SETTINGS, SETUP, WORKERS

# A worker answers this once it has applied all that came before, and reported all that it has.
SYNC = Method[[], None]("sync")

_URGENT_WITHIN, _OTHERS_WITHIN = 0.01, 0.5  # so that changes travel together


@dataclass(eq=False, slots=True)
class Member:
    """A worker, or the master."""

    peer: Peer = field(init=False)
    pid: int = 0
    serves: bool = False  # it is a worker, and has started
    silence: float = 0.0  # counted in ticks, since the whole machine may be suspended

    @property
    def silent(self) -> bool:
        return self.silence >= SILENT_AFTER

    @property
    def absent(self) -> bool:
        return self.silent or self.peer.closed.done()


class Hub:
    def __init__(self, listener: socket.socket, table: int) -> None:
        self.board = Board()
        self.handlers = Handlers()
        self.members: list[Member] = []
        # Each adds handlers that must know who calls.
        self.on_join: list[Callable[[Member, Handlers], None]] = []
        self.on_absence: list[Callable[[Member], None]] = []  # it has left, or has fallen silent
        self.has_board, self.deserted = asyncio.Event(), asyncio.Event()
        self._listener, self._table = listener, table
        self._open = asyncio.Event()
        self._connections = 0
        self._timer: asyncio.TimerHandle | None = None
        self._publish_at = math.inf
        self._loop = asyncio.get_running_loop()
        self._background = BackgroundTasks()
        self.handlers.add(CATCH_UP, self.publish)
        listener.listen(socket.SOMAXCONN)  # again, so that those who connect learn this pid
        listener.setblocking(False)
        self._background.start(self._accept_all())

    def open(self) -> None:
        """Welcomes the processes that have connected. Call it once all handlers are there."""
        self.board.on_write = self._publish_soon
        self._background.repeat("heartbeat", HEARTBEAT, self._count_silence)
        self._open.set()

    def workers(self) -> list[Member]:
        """Those that can be asked, the oldest first."""
        return [each for each in self.members if each.serves and not each.absent]

    def publish_workers(self) -> None:
        self.board.set(WORKERS, frozenset(each.pid for each in self.members if each.serves))

    def publish(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._publish_at = None, math.inf
        if changes := self.board.take_changes():
            frame = framed(CHANGES, [changes])
            for member in self.members:
                member.peer.send(frame)

    async def sync(self, patience: float = SILENT_AFTER) -> None:
        """Returns once the workers have the board as it is now, and have reported their news."""

        async def sync(member: Member) -> None:
            with contextlib.suppress(PeerLost, TimeoutError):
                async with asyncio.timeout(patience):
                    await member.peer.ask(SYNC)

        self.publish()
        await asyncio.gather(*map(sync, self.workers()))

    def _publish_soon(self, urgent: bool) -> None:
        delay = _URGENT_WITHIN if urgent else _OTHERS_WITHIN
        if (at := self._loop.time() + delay) < self._publish_at:
            if self._timer:
                self._timer.cancel()
            self._timer, self._publish_at = self._loop.call_later(delay, self.publish), at

    async def _accept_all(self) -> None:
        async def accept() -> None:
            connection, _ = await self._loop.sock_accept(self._listener)
            if rendezvous.is_ours(connection):
                self._connections += 1
                self._background.start(self._serve(connection))
            else:
                connection.close()

        self._background.repeat("coordinator link", 0, accept)
        await asyncio.sleep(SILENT_AFTER)
        if not self._connections:  # whoever started this process has gone
            self.deserted.set()

    async def _offer_board(self, rows: Rows) -> None:
        """A new worker's knows nothing of what has happened since the start, so it comes last."""
        (offered := Board()).replace(rows)
        if self.has_board.is_set() or not offered.get(SETTINGS):
            return
        if not (offered.get(GENERATION) or offered.get(SETUP).has_master):
            await asyncio.sleep(NEWCOMER_WAITS)
        if not self.has_board.is_set():
            self.board.replace(rows)
            self.has_board.set()

    async def _serve(self, connection: socket.socket) -> None:
        member, handlers = Member(), Handlers()
        peer = member.peer = Peer(handlers, self.publish)

        async def hello(pid: int, rows: Rows) -> None:
            await self._offer_board(rows)
            await self._open.wait()
            handlers.update(self.handlers)
            handlers.add(PING, lambda: peer.tell(CHANGES, {}))
            for join in self.on_join:
                join(member, handlers)
            self.publish()
            member.pid = pid
            self.members.append(member)
            peer.tell(WELCOME, os.getpid(), dict(self.board.rows))

        handlers.add(HELLO, hello)
        try:
            socket.send_fds(connection, [os.fstat(self._table).st_ino.to_bytes(8)], [self._table])
            await self._loop.connect_accepted_socket(lambda: peer, connection)
            await asyncio.wait([peer.closed])
        except OSError:
            connection.close()
        self._connections -= 1
        if member in self.members:
            self.members.remove(member)
            self.publish_workers()
            self._report_absence(member)
        if not self._connections:
            self.deserted.set()

    def _count_silence(self) -> None:
        for member in self.members:
            peer, was_silent = member.peer, member.silent
            member.silence, peer.heard = 0.0 if peer.heard else member.silence + HEARTBEAT, False
            if member.silent and not was_silent:
                peer.give_up()
                self._report_absence(member)

    def _report_absence(self, member: Member) -> None:
        for absent in self.on_absence:
            absent(member)
