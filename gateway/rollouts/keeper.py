"""The coordinator's side of rollouts: from workers' tallies to the store, and back to the board."""

import asyncio
import logging
import time
from collections.abc import Callable

from gateway.config.live import LiveSettings
from gateway.health.snapshot import HealthSnapshot
from gateway.rollouts import document
from gateway.rollouts.limits import health_fault, sides, why_not_shadowed
from gateway.rollouts.member import Member
from gateway.rollouts.published import STAGES, STANDINGS, TALLY, Stage
from gateway.rollouts.standing import Standing, State
from gateway.rollouts.tally import Tally
from gateway.rollouts.words import headline
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.hub import Hub
from gateway.store.backend import StoreAway
from gateway.store.documents import Document, Store
from gateway.telemetry.events import events
from gateway.telemetry.logs import fields, log
from gateway.triton.discovery import PolledCluster

_EVERY = 0.5


class RolloutKeeper:
    def __init__(
        self,
        settings: LiveSettings,
        hub: Hub,
        store: Store | None,
        cluster: PolledCluster,
        health: HealthSnapshot,
    ) -> None:
        self.on_stage: Callable[[], None] = lambda: None  # the aliases have changed
        self._settings, self._hub, self._board = settings, hub, hub.board
        self._store, self._cluster, self._health = store, cluster, health
        self._members: dict[str, Member] = {}
        self._wake = asyncio.Event()
        self._background = BackgroundTasks()
        hub.handlers.add(TALLY, self._take)

    async def start(self) -> None:
        """The first requests should find the verdict, as `from` may be long gone."""
        if self._store:
            await self._exchange_all()
            self._background.repeat("rollouts", _EVERY, self._exchange_all, self._wake)

    def follow_settings(self) -> None:
        if not self._store:
            return
        rollouts, before = self._settings.current.rollouts, self._members
        self._members = {}
        for name, rollout in rollouts.items():
            if not ((member := before.get(name)) and member.rollout.key == rollout.key):
                key, standing = self._board[STANDINGS].get(name, ("", None))
                member = Member(self._store.me, rollout, standing if key == rollout.key else None)
                self._wake.set()
            member.rollout, self._members[name] = rollout, member
        for name in self._board[STANDINGS].keys() - rollouts.keys():
            self._board.put(STANDINGS, name, None)
            self._board.put(STAGES, name, None)

    def _take(self, name: str, key: str, stage: float, tally: Tally) -> None:
        if (member := self._members.get(name)) and member.rollout.key == key:
            before = member.known
            member.add(stage, tally, time.time())
            if member.known is not before:
                self._publish(name, member)
                self._wake.set()

    async def _exchange_all(self) -> None:
        self.follow_settings()
        await asyncio.gather(*[self._exchange(*each) for each in self._members.items()])

    async def _exchange(self, name: str, member: Member) -> None:
        store, rollout, where = self._store, member.rollout, document.document_name(name)
        assert store
        runs = member.known and member.known.runs
        if runs and (fault := health_fault(rollout, self._health, time.monotonic())):
            member.roll_back(fault, time.time())
            self._publish(name, member)
        loaded = self._cluster.peek(sides(rollout))
        barred = why_not_shadowed(rollout, self._settings.current, loaded)

        def change(found: Document, now: float) -> Document:
            try:
                stored = document.parse(name, found)
            except ValueError:
                raise store.damaged(where) from None
            member.change(stored, rollout.shadow > 0 and not barred, now)
            return document.dump(stored)

        member.begin_exchange(time.monotonic_ns() // 1000)
        try:
            written = await store.update(where, change)
        except StoreAway:
            pass  # the store has said so
        else:
            member.end_exchange(document.parse(name, written).rollouts[rollout.key])
        if self._members.get(name) is member:
            self._publish(name, member)

    def _publish(self, name: str, member: Member) -> None:
        """A successor may store what the board has, so that holds nothing that is still to add."""
        board, key = self._board, member.rollout.key
        if not (known := member.known):
            return
        old_key, old = board[STANDINGS].get(name, ("", known))
        if old_key != key or old.progress != known.progress:
            _announce(name, known)
        board.put(STANDINGS, name, (key, known), urgent=False)
        stage = Stage(key, known.weight, known.runs, member.gateways if known.runs else 0)
        if board[STAGES].get(name) != stage:
            board.put(STAGES, name, stage)
            self._hub.publish()
            self.on_stage()


def _announce(name: str, standing: Standing) -> None:
    text, is_bad = headline(standing), standing.state is State.ROLLED_BACK
    detail, ids = standing.reason, (standing.shadowed or standing.tally).ids
    if is_bad and ids:
        detail += f"; captured requests that disagreed: {', '.join(ids)}"
    log.log(
        logging.WARNING if is_bad else logging.INFO,
        'rollout "%s" %s',
        name,
        f"{text}: {detail}" if detail else text,
        extra=fields(alias=name),
    )
    events.add("rollout", text, detail, warning=is_bad, model=name)
