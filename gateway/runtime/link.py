"""A worker's or the master's connection to the coordinator, which it replaces if need be."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from time import monotonic
from typing import Any, ParamSpec, TypeVar

from gateway.errors import SetupError, Unavailable
from gateway.runtime import rendezvous
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.board import Board, Rows
from gateway.runtime.exits import describe_exit
from gateway.runtime.messages import Handlers, Method, Peer, PeerLost
from gateway.runtime.setup import SETUP
from gateway.runtime.shared_numbers import new_table

P = ParamSpec("P")
R = TypeVar("R")

HELLO = Method[[int, Rows], None]("hello")  # with the sender's pid, and its copy of the board
WELCOME = Method[[int, Rows], None]("welcome")  # the same from the coordinator
CHANGES = Method[[Rows], None]("changes")
PING = Method[[], None]("ping")
CATCH_UP = Method[[], None]("catch up")  # is answered after all changes so far

HEARTBEAT = 0.5
SILENT_AFTER = 2.0
AWAY_AFTER = 10.0  # the gateway turns unready
_STUCK_AFTER, _START_TIMEOUT = 30.0, 300.0  # many workers on few cores start slowly
NEWCOMER_WAITS = 0.3  # under gunicorn, for older workers, whose state must not be lost
_RETRY_EVERY, _RESTART_GAP = 0.05, 1.0

log = logging.getLogger("gateway")


class Link:
    def __init__(self, name: str, board: Board | None = None) -> None:
        """With a `board` to begin from, this process starts a coordinator when there is none."""
        self.board = board or Board()
        self.handlers = Handlers()
        self.table = -1  # the descriptor of the shared numbers
        self.silence = 0.0  # counted in ticks, since the whole machine may be suspended
        self.connections, self.own_pid = 0, os.getpid()
        self._name, self._may_start = name, board is not None
        self._peer: Peer | None = None
        self._pid = self._killed = 0
        self._child: subprocess.Popen[bytes] | None = None
        self._in_master = self.board.get(SETUP).has_master
        self._started_at = monotonic() - _RESTART_GAP + (0 if self._in_master else NEWCOMER_WAITS)
        self._lost = asyncio.Event()
        self._background = BackgroundTasks()
        self.handlers.add(CHANGES, self.board.apply)

    async def join(self) -> None:
        """Returns once the board is the coordinator's."""
        self._background.repeat("heartbeat", HEARTBEAT, self._watch)
        await self._connect()
        self._background.repeat("coordinator link", HEARTBEAT, self._connect, self._lost)

    async def close(self) -> None:
        """The coordinator exits when its last process has left."""
        await self._background.close()
        if self._may_start and self._pid and rendezvous.is_stopped(self._pid):
            self._kill()  # or it would stay for ever
        if peer := self._peer:
            peer.close()
            await peer.closed

    def end_child(self, patience: float) -> None:
        if self._child:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(patience)
            self._child.kill()
            self._child.wait()

    @property
    def connected(self) -> bool:
        return self._peer is not None and self.silence < SILENT_AFTER

    @property
    def away(self) -> bool:
        return self.silence >= AWAY_AFTER

    def tell(self, method: Method[P, Any], *arguments: P.args, **named: P.kwargs) -> None:
        """It is lost while there is no coordinator."""
        if self._peer:
            self._peer.tell(method, *arguments, **named)

    async def ask(self, method: Method[P, R], *arguments: P.args, **named: P.kwargs) -> R:
        """If the coordinator is replaced meanwhile, its successor is asked."""
        while not self.away:
            with contextlib.suppress(PeerLost):
                if self._peer:
                    return await self._peer.ask(method, *arguments, **named)
            await asyncio.sleep(_RETRY_EVERY)
        raise Unavailable("the gateway's coordinator does not answer; retry")

    async def _connect(self) -> None:
        while not self._peer:
            self._reap()
            if connection := rendezvous.connect(self._name):
                self._pid = self._child.pid if self._child else rendezvous.pid_behind(connection)
                with contextlib.suppress(ConnectionError):
                    await self._greet(connection)
            elif self._may_start and not self._child:
                await asyncio.sleep(self._started_at + _RESTART_GAP - monotonic())
                self._start()
            if not self._peer:
                self._pid = 0
                await asyncio.sleep(_RETRY_EVERY)

    def _start(self) -> None:
        if not (listener := rendezvous.listen(self._name)):
            return
        with listener:
            self.table = self.table if self.table >= 0 else new_table()
            handed = listener.fileno(), self.table
            # Another server may have found the gateway's code where the interpreter would not.
            path = {} if self._in_master else {"PYTHONPATH": os.pathsep.join(sys.path)}
            self._started_at = monotonic()
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "gateway.coordinator", *map(str, handed)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=handed,
                env={"GRPC_VERBOSITY": "NONE", **os.environ, **path},
                start_new_session=True,
            )

    def _reap(self) -> None:
        if self._child and (code := self._child.poll()) is not None:
            killed_here = self._child.pid == self._killed
            self._child, how = None, describe_exit(code)
            if not self.connections and code > 0:
                raise SetupError(f"the coordinator {how} as it started; see the log above")
            if code and not killed_here:
                log.warning("the coordinator %s; starting another", how)

    async def _greet(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as undo:
            undo.enter_context(connection)
            await self._receive_table(connection)
            welcomed = loop.create_future()
            peer = Peer(self.handlers)

            def welcome(pid: int, rows: Rows) -> None:
                self._peer, self._pid, self.silence = peer, pid, 0.0
                self.connections += 1
                self.board.replace(rows)
                welcomed.set_result(None)

            self.handlers.add(WELCOME, welcome)
            peer.closed.add_done_callback(lambda _: self._lose(peer))
            await loop.create_unix_connection(lambda: peer, sock=connection)
            undo.pop_all()
        peer.tell(HELLO, self.own_pid, dict(self.board.rows))
        await asyncio.wait([welcomed, peer.closed], return_when=asyncio.FIRST_COMPLETED)

    async def _receive_table(self, connection: socket.socket) -> None:
        """The coordinator's first bytes name its table, and carry a descriptor of it."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(connection.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(connection.fileno())
        if self.connections:  # to close a second descriptor would drop this process's locks
            inode = connection.recv(8)
            if inode and int.from_bytes(inode) != os.fstat(self.table).st_ino:
                log.error("this worker shares no counters with the new coordinator, and exits")
                os.kill(os.getpid(), signal.SIGTERM)
            return
        if not (received := socket.recv_fds(connection, 8, 1)[1]):
            raise ConnectionResetError
        if self.table >= 0:
            os.close(self.table)
        self.table = received[0]
        os.set_inheritable(self.table, False)

    def _lose(self, peer: Peer) -> None:
        if peer is self._peer:
            self._peer, self._pid = None, 0
            self._lost.set()

    def _watch(self) -> None:
        peer, was_away = self._peer, self.away
        self.silence = 0.0 if peer and peer.heard else self.silence + HEARTBEAT
        if peer:
            self._reap()  # another worker may have replaced this one's child
            peer.heard = False
            if self.silence < SILENT_AFTER:
                peer.tell(PING)
            if self.away and not was_away:
                peer.give_up()
        if self.away and not was_away and self.connections:
            log.error("the coordinator has not answered for %.0f s", self.silence)
        if self._pid and self._may_start and self.silence >= SILENT_AFTER:
            starting_for = min(self.silence, monotonic() - self._started_at) if self._child else 0
            stuck = self.silence >= _STUCK_AFTER if peer else starting_for > _START_TIMEOUT
            if stuck or rendezvous.is_stopped(self._pid):
                log.warning("the coordinator does not answer, and is killed; starting another")
                self._kill()

    def _kill(self) -> None:
        """So there are never two."""
        self._killed = self._pid
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)
