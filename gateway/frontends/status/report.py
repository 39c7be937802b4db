"""The body of GET /status, as one tenant may see it."""

import asyncio
import contextlib
import functools
import gzip
from collections import Counter
from dataclasses import dataclass, replace
from importlib.metadata import version
from time import monotonic, thread_time, time
from typing import Any

import orjson

from gateway.config.settings import Settings
from gateway.config.tenants import DEFAULT_TENANT, TenantSettings
from gateway.errors import Unavailable
from gateway.frontends.directory import Directory
from gateway.frontends.status.alias_report import AliasReport
from gateway.frontends.status.event_report import describe_events
from gateway.frontends.status.figures import NO_TRAFFIC, Grouped
from gateway.frontends.status.model_report import ModelReport, name_order, sick_first
from gateway.frontends.status.outlook import recovery_times, relapsed, since_recovery
from gateway.frontends.status.request_faults import Requests
from gateway.frontends.status.rollout_report import describe_rollouts
from gateway.frontends.status.summary import summarize
from gateway.health import explain
from gateway.health.worker_news import QUEUED
from gateway.loading.published import LISTING
from gateway.routing.aliases import listed
from gateway.runtime.setup import WORKERS
from gateway.telemetry.events import EVENTS
from gateway.telemetry.recent import MINUTE, STEP, Count, Traffic, unknown_traffic
from gateway.telemetry.reports import TRAFFIC

_VERSION = version("triton-gateway")
# A body is used again for this many times the CPU time that it took, and for a second at most.
# So a hundred open pages cost a worker little more than one.
_REUSE_FACTOR, _REUSE_AT_MOST = 100, 1.0
_LIST_EVERY, _WAITS_AT_MOST = 5.0, 1.0


@dataclass
class Body:
    plain: bytes
    settings: Settings
    states: object
    expires: float

    @functools.cached_property
    def gzipped(self) -> bytes:
        return gzip.compress(self.plain, compresslevel=1)


class Reports:
    def __init__(self) -> None:
        self._bodies: dict[tuple[str, ...], Body] = {}  # by tenant, and what is closed to it
        self._turn = asyncio.Lock()
        self._listing: asyncio.Task[None] | None = None
        self._listed_at = 0.0

    async def _list_loadable(self, directory: Directory) -> frozenset[str]:
        """Triton may be slow to list its repository. So only the first report waits for that."""
        worker, settings = directory.worker, directory.settings
        if not settings.loading.on_demand:
            return frozenset()

        async def list_models() -> None:
            with contextlib.suppress(Unavailable):
                await worker.resolver.loadable(settings)

        last = self._listing
        if not last or (last.done() and monotonic() > self._listed_at + _LIST_EVERY):
            self._listed_at, self._listing = monotonic(), asyncio.create_task(list_models())
            if not last:
                await asyncio.wait([self._listing], timeout=_WAITS_AT_MOST)
        return worker.link.board.get(LISTING).names

    async def body(self, directory: Directory) -> Body:
        loadable = await self._list_loadable(directory)
        async with self._turn:
            return await self._body(directory, loadable)

    async def _body(self, directory: Directory, loadable: frozenset[str]) -> Body:
        now, viewer = monotonic(), (directory.tenant.name, *directory.access.closed)
        settings, states = directory.settings, _states(directory)
        self._bodies = {
            key: body
            for key, body in self._bodies.items()
            if now < body.expires and body.settings is settings and body.states == states
        }
        if viewer not in self._bodies:
            traffic, began = await _traffic(directory), thread_time()
            plain = orjson.dumps(
                _report(directory, traffic, loadable), option=orjson.OPT_SERIALIZE_NUMPY
            )
            lasts = min(_REUSE_FACTOR * (thread_time() - began), _REUSE_AT_MOST)
            self._bodies[viewer] = Body(plain, settings, states, monotonic() + lasts)
        return self._bodies[viewer]


def _states(directory: Directory) -> object:
    """No body outlasts these, or one worker would say "Working" after another had said not."""
    health = directory.worker.health
    return (
        health.why_not_ready(),
        [each.up for each in health.snapshot.replicas.values()],
        [each.state for each in health.snapshot.all_models()],
        max(directory.worker.link.board[EVENTS], default=0),
    )


async def _traffic(directory: Directory) -> Traffic:
    worker, tenant = directory.worker, directory.tenant
    if worker.link.connected:
        worker.report_now()
        with contextlib.suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(_WAITS_AT_MOST):
                return await worker.link.ask(TRAFFIC, None if tenant.sees_errors else tenant.name)
    return unknown_traffic()


def _report(directory: Directory, of_all: Traffic, loadable: frozenset[str]) -> dict[str, Any]:
    worker, tenant, board = directory.worker, directory.tenant, directory.worker.link.board
    traffic = _as_seen(directory, of_all)
    queued = sum(map(Counter, board[QUEUED].values()), Counter[str]())
    report = ModelReport(directory, traffic, queued, loadable)
    events = sorted(board[EVENTS].values())
    doubted = relapsed(events, time())
    ready = (
        (each.name, each.version, each.since)
        for each in worker.health.snapshot.all_models()
        if each.ready and (each.name, each.version) not in doubted
    )
    judged = since_recovery(traffic, recovery_times(ready, directory.settings.aliases), monotonic())
    models, aliases = report.models(), AliasReport(directory, traffic, judged, report).aliases()
    rollouts = describe_rollouts(directory, report)
    return {
        **summarize(directory, Requests(directory, judged, doubted), models, aliases, rollouts),
        "time": explain.wall_time(monotonic()),
        "gateway_version": _VERSION,
        "workers": len(board.get(WORKERS)),
        "tenant": tenant.name if directory.settings.tenants else None,
        "own_traffic_only": not tenant.sees_errors,
        "complete": traffic.complete,
        "history_step_seconds": STEP,
        "total": Grouped(traffic, lambda _: True).figures(history=True).get(True, NO_TRAFFIC),
        "replicas": [
            {"replica": address, "up": each.up, "since": explain.wall_time(each.since)}
            for address, each in worker.health.snapshot.replicas.items()
        ],
        "models": sick_first(models),
        "aliases": sick_first(aliases),
        "rollouts": rollouts,
        "tenants": _tenants(directory, traffic, of_all),
        "events": describe_events(events, tenant),
    }


def _as_seen(directory: Directory, traffic: Traffic) -> Traffic:
    """Only under the names that the viewer may use, so that totals agree with rows."""
    tenant, aliases = directory.tenant, directory.settings.aliases
    if tenant.has_all_models:
        return traffic
    fronts = {c.model: a for a in filter(tenant.may_use, aliases) for c in listed(aliases, a)}
    kept = {}
    for row, series in enumerate(traffic.series):
        if any(map(tenant.may_use, filter(None, (series.model, series.alias)))):
            kept[row] = series
        elif series.tenant == tenant.name:  # one that named a version has no alias in its series
            kept[row] = series._replace(alias=fronts.get(series.model, ""))
    rows = list(kept)
    steps, rates, latencies = traffic.steps[rows], traffic.rates[rows], traffic.latencies[rows]
    return replace(traffic, series=[*kept.values()], steps=steps, rates=rates, latencies=latencies)


def _tenants(directory: Directory, traffic: Traffic, of_all: Traffic) -> list[dict[str, Any]]:
    """Shares are of all models' time, whichever the viewer may use."""
    settings, caller = directory.settings, directory.tenant
    if not settings.tenants:
        return []
    has_default = settings.auth.api_keys_file or not settings.needs_keys
    named = ({DEFAULT_TENANT: TenantSettings()} if has_default else {}) | settings.tenants
    figures = Grouped(traffic, lambda series: series.tenant).figures(history=True)
    seconds = Grouped(of_all, lambda series: series.tenant).total(Count.MODEL_SECONDS, MINUTE)
    whole = sum(seconds.values()) if caller.admin else 0
    return [
        {
            "name": name,
            "share": own.share,
            "rate_limit": own.requests_per_second,
            **figures.get(name, NO_TRAFFIC),
            "model_seconds": round(seconds.get(name, 0.0), 3),
            "real_share": round(seconds.get(name, 0.0) / whole, 4) if whole else None,
        }
        for name, own in sorted(named.items(), key=lambda each: name_order(each[0]))
        if caller.admin or name == caller.name
    ]
