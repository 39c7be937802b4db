"""Builds the coordinator's long-lived objects, and connects them."""

import asyncio
from functools import partial
from time import monotonic

from gateway.capture.sweeper import Sweeper
from gateway.config.live import LiveSettings
from gateway.config.variables import ambiguous_variables, misspelt_names
from gateway.coordinator.config_follower import ConfigFollower
from gateway.coordinator.keys_follower import KeysFollower
from gateway.coordinator.metrics_server import serve_metrics
from gateway.coordinator.scrape import Scraper
from gateway.coordinator.signing_keys_follower import SigningKeysFollower
from gateway.coordinator.totals import Totals
from gateway.coordinator.watchdog import Watchdog
from gateway.health.keeper import HealthKeeper
from gateway.loading.admin import Admin
from gateway.loading.following import Following
from gateway.loading.loader import Loader
from gateway.loading.model_names import ModelNames
from gateway.loading.on_demand import OnDemand
from gateway.loading.published import ADMIN_LOAD, ADMIN_UNLOAD, LIST_MODELS, LOAD_ON_DEMAND
from gateway.loading.repository import Repository
from gateway.loading.unloads import Unloads
from gateway.loading.upkeep import Upkeep
from gateway.rollouts.keeper import RolloutKeeper
from gateway.rollouts.published import STAGES
from gateway.rollouts.targets import with_rollouts
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.hub import Hub
from gateway.runtime.link import HEARTBEAT
from gateway.runtime.notes import ADD_NOTE, Note, add_note
from gateway.runtime.setup import (
    GENERATION,
    REREAD,
    SET_SUPERVISOR,
    SETUP,
    STARTED,
    SUPERVISOR,
    settings_on,
)
from gateway.runtime.shared_numbers import SharedNumbers
from gateway.store.documents import open_store
from gateway.telemetry.events import events
from gateway.telemetry.logs import log, set_log_level
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.reports import SCRAPE
from gateway.tenants.signing_keys import REFETCH
from gateway.triton.discovery import PolledCluster

_FILES_EVERY = 0.25


class Coordinator:
    def __init__(self, hub: Hub, numbers: SharedNumbers) -> None:
        board, metrics = hub.board, Metrics()
        self._hub, self._board, self._setup = hub, board, board.get(SETUP)
        self._settings = settings = LiveSettings(with_rollouts(settings_on(board), board[STAGES]))
        self._store = None if self._setup.looks_only else open_store(settings.current.store, board)
        self._cluster = cluster = PolledCluster(settings, hub)
        self._health = health = HealthKeeper(settings, hub, cluster)
        self._rollouts = RolloutKeeper(settings, hub, self._store, cluster, health.snapshot)
        self._repository = repository = Repository(cluster, board)
        self._loader = loader = Loader(settings, board, cluster, numbers, metrics, self._store)
        self._upkeep = Upkeep(settings, cluster, repository, loader, hub)
        self._names = ModelNames(settings, board, cluster)
        self._keys = KeysFollower(board)
        self._signing_keys = SigningKeysFollower(board)
        self._watchdog = Watchdog(hub, settings)
        self._totals = Totals(hub, metrics)
        self._scraper = Scraper(hub, self._totals, metrics)
        source = self._setup.source
        self._config = ConfigFollower(source, hub, self._follow_settings) if source else None
        self._started = asyncio.Event()
        self._background = BackgroundTasks()

        unloads = Unloads(settings, cluster, health.snapshot, loader, hub)
        self._following = Following(cluster, loader, unloads)
        admin = Admin(settings, cluster, unloads, repository, loader, hub)
        on_demand = OnDemand(board, cluster, health.snapshot, repository, loader)
        hub.handlers.add(ADMIN_LOAD, admin.load)
        hub.handlers.add(ADMIN_UNLOAD, admin.unload)
        hub.handlers.add(LOAD_ON_DEMAND, on_demand.load)
        hub.handlers.add(LIST_MODELS, repository.refresh)
        hub.handlers.add(SCRAPE, self._scraper.scrape)
        hub.handlers.add(REFETCH, self._signing_keys.refetch)
        hub.handlers.add(ADD_NOTE, self._add_note)
        hub.handlers.add(SET_SUPERVISOR, partial(board.set, SUPERVISOR))
        hub.handlers.add(REREAD, self._reread)
        hub.handlers.add(STARTED, self._wait_until_started)
        cluster.on_poll = self._follow_poll
        self._rollouts.on_stage = self._follow_stages

    async def start(self) -> None:
        settings, background = self._settings.current, self._background
        if generation := self._board.get(GENERATION):
            log.warning("a new coordinator has taken over")
            events.add("restart", "the coordinator died or froze, and was replaced", warning=True)
            self._totals.recent.gap_at = monotonic()
        self._board.set(GENERATION, generation + 1)
        if port := settings.metrics.port:
            serve_metrics(self._scraper.scrape, settings.host, port)
        self._keys.adopt(settings)
        self._signing_keys.adopt(settings)
        if self._config and not (generation or self._setup.has_master):
            await self._config.look(at_once=True)  # under --preload the settings may be old
        self._hub.open()
        background.repeat("keys files", _FILES_EVERY, self._keys.look)
        background.repeat("signing keys", _FILES_EVERY, self._signing_keys.look)
        if self._config:
            background.repeat("config file", _FILES_EVERY, self._config.look)
        background.repeat("metrics", HEARTBEAT, self._totals.add_own)
        background.repeat("watchdog", HEARTBEAT, self._watchdog.look)
        await self._cluster.start()
        await self._rollouts.start()
        if not self._setup.looks_only:
            background.repeat("capture folder", HEARTBEAT, Sweeper(self._settings).sweep)
            await self._upkeep.start()
            self._health.control = self._upkeep
        elif settings.loading.on_demand:
            await self._repository.read()
        background.repeat("model names", HEARTBEAT, self._follow_names)
        self._follow_poll(changed=True)
        self._health.start()
        self._started.set()

    async def stop(self) -> None:
        await self._loader.fleet.leave()

    async def _wait_until_started(self) -> None:
        await self._started.wait()

    async def _add_note(self, note: Note) -> bool:
        """As a coroutine, so that the board has it before the answer comes."""
        return add_note(self._board, note)

    def _reread(self) -> None:
        if self._config:
            self._config.asked = True
        else:
            log.warning("there is no config file to reload; name one with --config")

    def _follow_settings(self) -> None:
        self._settings.current = with_rollouts(settings_on(self._board), self._board[STAGES])
        self._rollouts.follow_settings()
        set_log_level(self._settings.current.log)
        self._keys.adopt(self._settings.current)
        self._signing_keys.adopt(self._settings.current)
        self._cluster.resolve_now.set()
        self._follow_poll(changed=True)

    def _follow_stages(self) -> None:
        self._settings.current = with_rollouts(settings_on(self._board), self._board[STAGES])
        self._follow_poll(changed=True)

    def _follow_poll(self, changed: bool) -> None:
        if changed:
            self._follow_names()  # first, so that no new model gets another's settings
            if self._health.control:
                self._upkeep.follow_models()
        self._health.step_soon(at_once=changed)

    def _follow_names(self) -> None:
        if self._names.follow():
            settings = self._settings.current
            misspelt = misspelt_names(settings, self._names.names).values()
            for warning in (*ambiguous_variables(settings), *misspelt):
                if add_note(self._board, ("warning", warning)):
                    log.warning("%s", warning)
