"""Polls one Triton for the coordinator, and puts what has changed on the board."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import grpc
from tritonclient.grpc import service_pb2

from gateway.config.live import LiveSettings
from gateway.errors import NotFound
from gateway.runtime.background import cancel_all
from gateway.runtime.board import Board
from gateway.tensors.model import Model, model_key
from gateway.triton import messages, restrictions
from gateway.triton.catalog import Counters
from gateway.triton.configs import Configs, ConfigUse, Key
from gateway.triton.failures import restriction
from gateway.triton.published import COUNTED_AT, COUNTERS, MODELS, REPLICAS, ReplicaState
from gateway.triton.replica import PING_TIMEOUT, POLL_TIMEOUT, Replica, control_failure

_POLL_EVERY = 0.5
_MIN_POLL_GAP = 0.1  # each request for an unknown model asks for a poll, so polls need a limit
_POLL_IS_LATE_AFTER = 1.0


class _Reading(NamedTuple):
    parsed: dict[bytes, tuple[Key, Counters]]  # each model's statistics, by their bytes
    counters: dict[str, Counters | None]  # those that have changed
    models: dict[str, Model] | None  # all of them, if a config has changed
    asked_at: float


class PolledReplica(Replica):
    def __init__(
        self,
        address: str,
        target: str,
        settings: LiveSettings,
        board: Board,
        use: ConfigUse,
        on_poll: Callable[[bool], None],
    ) -> None:
        """`on_poll` is told whether the replica's state or its models have changed."""
        super().__init__(address, target, 1, settings)
        self.polled_at = 0.0  # when the last finished poll began
        self.configs = Configs(partial(PolledReplica._read_config, self._weak), use)
        self.suspect = False  # a worker has found it down, perhaps through a fault of its own
        self._board: Board | None = board
        self._on_poll = on_poll
        self._parsed: dict[bytes, tuple[Key, Counters]] = {}
        self._wake = asyncio.Event()
        self._poll_ended = asyncio.Event()
        if state := board[REPLICAS].get(address):
            self._take_over(board, state)
        self._publish_state()
        self._background.repeat("poll", _POLL_EVERY, self._poll, self._wake)

    async def refresh(self) -> None:
        asked = monotonic()
        self.statistics.expire_names()
        while self.polled_at < asked:
            self._wake.set()
            await self._poll_ended.wait()

    def recheck(self) -> None:
        self._wake.set()

    def mark_down(self, problem: str) -> None:
        self.up, self.problem = False, problem

    async def check_config(self, name: str) -> None:
        """Polls at once if Triton's config for this model is not the one in the catalog."""
        with contextlib.suppress(grpc.aio.AioRpcError):
            if (model := self.model(name)) and await self.configs.has_changed(model):
                await self.refresh()

    def withdraw(self) -> None:
        """Takes its rows off the board."""
        if board := self._board:
            for key in self.catalog.by_key.keys() | self.catalog.counters.keys():
                board.put(MODELS, (self.address, key), None)
                board.put(COUNTERS, (self.address, key), None)
            board.put(COUNTED_AT, self.address, None)
            board.put(REPLICAS, self.address, None)
        self._board, self._parsed = None, {}
        self.configs.forget()

    def _take_over(self, board: Board, state: ReplicaState) -> None:
        own = self.address
        self.up, self.problem, self.epoch = state.up, state.problem, state.epoch
        self.frozen_since = state.frozen_since
        self.restrictions = {restrictions.Protocol(k): v for k, v in state.restrictions.items()}
        self.polled_at = board[COUNTED_AT].get(own, 0.0)
        self.catalog.change_models({k: m for (at, k), m in board[MODELS].items() if at == own})
        counters = {key: each for (at, key), each in board[COUNTERS].items() if at == own}
        self.catalog.change_counters(counters, self.polled_at)

    def _publish_state(self) -> bool:
        """Returns whether it has changed."""
        if not self._board:
            return False
        closed = {protocol.value: header for protocol, header in self.restrictions.items()}
        facts = self.up, self.problem, self.frozen_since, self.epoch, self.control_is_late
        self.ambiguous = frozenset(self.statistics.ambiguous)
        state = ReplicaState(self.target, *facts, closed, self.ambiguous)
        changed = state != self._board[REPLICAS].get(self.address)
        self._board.put(REPLICAS, self.address, state)
        return changed

    async def _poll(self) -> None:
        if (pause := self.polled_at + _MIN_POLL_GAP - monotonic()) > 0:
            await asyncio.sleep(pause)
        began, models, is_first = monotonic(), self.catalog.by_key, not self.polled_at
        reading = asyncio.create_task(self._read_catalog())
        try:
            while not (await asyncio.wait([reading], timeout=_POLL_IS_LATE_AFTER))[0]:
                self.control_is_late = True
                self._publish_state()
                await self._ping()
                self.frozen_since = None
            self.control_is_late = False
            self._take(reading.result())
        except grpc.aio.AioRpcError as error:
            self.configs.describe_again()  # the reading may have ended just as the ping failed
            self._poll_failed(error, began)
        else:
            self.epoch += not self.up
            self.up, self.problem, self.frozen_since = True, "", None
        finally:
            self.polled_at = began
            self._poll_ended.set()
            self._poll_ended = asyncio.Event()
            self._on_poll(self._publish_state() or is_first or models is not self.catalog.by_key)
            await cancel_all([reading])

    async def _read_catalog(self) -> _Reading:
        if not self.up:
            self.statistics.forget()
        # This lists the ready models, shows their progress and proves the connection.
        asked_at, suspect, self.suspect = monotonic(), self.suspect, False
        stats = await self.statistics.read()
        if not self.up:
            self.configs.forget()
            # A ping with no secret shows that inference is open, in case a reload brings one.
            has_secret = restrictions.secrets_of(self._settings.current)
            self.restrictions = {} if has_secret else {restrictions.Protocol.INFERENCE: ""}
        if suspect or not self.up:
            await self._ping()
        await self._learn_restrictions()

        # Bytes that have been seen before need no parsing, which costs far more than the call.
        known, parsed, before = self._parsed, {}, self.catalog.counters
        for each in stats:
            raw = each.SerializeToString()
            parsed[raw] = known.get(raw) or ((each.name, each.version), Counters.of(each))
        changes: dict[str, Counters | None] = {}
        for key, counters in (parsed[raw] for raw in parsed.keys() - known.keys()):
            if (earlier := before.get(model_key(*key))) != counters:
                changes[model_key(*key)] = counters
                if earlier and counters.restarted_since(earlier):
                    self.configs.stale.add(key[0])
        listed = {key for key, _ in parsed.values()}
        if len(before) + len(changes.keys() - before.keys()) != len(listed):
            changes |= dict.fromkeys(before.keys() - {model_key(*key) for key in listed})
        models = await self.configs.update(listed)
        return _Reading(parsed, changes, models, asked_at)

    def _take(self, reading: _Reading) -> None:
        """All in one step, so that nobody sees half of a poll."""
        if not (board := self._board):
            return
        (self._parsed, counters, models, asked_at), known = reading, self.catalog.by_key
        keys = () if models is None else known.keys() | models.keys()
        found = {key: (models or {}).get(key) for key in keys}
        if changes := {key: model for key, model in found.items() if model != known.get(key)}:
            self.catalog.change_models(changes)
        self.catalog.change_counters(counters, asked_at)
        for key, model in changes.items():
            board.put(MODELS, (self.address, key), model)
        for key, each in counters.items():
            board.put(COUNTERS, (self.address, key), each)
        board.put(COUNTED_AT, self.address, asked_at)

    async def _learn_restrictions(self) -> None:
        unknown = [each for each in restrictions.Protocol if each not in self.restrictions]
        if unknown and restrictions.guards_secret(self._settings.current):
            self.restrictions |= await restrictions.find_restrictions(
                self._ask_without_secret, unknown
            )

    async def _ask_without_secret(self, method: str, **fields: object) -> Any:
        """The rest of triton_metadata is sent, since a proxy on the way may need it."""
        message = getattr(service_pb2, f"{method}Request")(**fields)
        secrets = restrictions.secrets_of(self._settings.current)
        return await self._call(method, message, POLL_TIMEOUT, but=secrets)

    def _poll_failed(self, error: Any, began: float) -> None:
        text = error.details() or error.code().name
        # A new coordinator cannot even connect to a Triton that has frozen before its time.
        connected = self.channels.next_ready() or self.up or self.frozen_since
        silent = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
        if connected and (silent or messages.NO_HANDSHAKE.search(text)):
            if monotonic() - self.answered_at < PING_TIMEOUT:
                return  # only the statistics have timed out
            self.frozen_since = self.frozen_since or began
            silence = _POLL_IS_LATE_AFTER + PING_TIMEOUT
            self.mark_down(f"connected, but no answer for {silence:.0f} s")
        elif restricted := restriction(text):
            self.frozen_since = None
            self.mark_down(restricted)
        elif self.up and messages.ABOUT_A_MODEL.search(text):
            self._wake.set()
        else:
            self.frozen_since = None
            self.mark_down(text)
            if not self.channels.next_ready():
                # With no connection, a poll costs Triton nothing. Poll early to see it come back.
                self._wake.set()

    async def _read_config(self, name: str, version: str) -> Any | None:
        try:
            return (await self.ask_patiently("ModelConfig", name=name, version=version)).config
        except grpc.aio.AioRpcError as error:
            if isinstance(control_failure(error), NotFound):
                return None
            raise
