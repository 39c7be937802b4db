"""The body of GET /status, as one tenant may see it."""

import asyncio
import functools
import gzip
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from time import monotonic, thread_time
from typing import Any

import orjson

from gateway.config.settings import Settings
from gateway.config.tenants import DEFAULT_TENANT, TenantSettings
from gateway.frontends.directory import Directory
from gateway.frontends.status.alias_report import AliasReport
from gateway.frontends.status.event_report import describe_events
from gateway.frontends.status.figures import NO_TRAFFIC, Grouped
from gateway.frontends.status.model_report import ModelReport, sick_first
from gateway.frontends.status.summary import summarize
from gateway.health import explain
from gateway.runtime.published_settings import PublishedSettings
from gateway.telemetry.events import events
from gateway.telemetry.recent import MINUTE, STEP, Count, Traffic

_VERSION = version("triton-gateway")
# A body is used again for this many times the CPU time that it took, and for a second at most.
# So a hundred open pages cost a worker little more than one.
_REUSE_FACTOR, _REUSE_AT_MOST = 100, 1.0
_LIST_EVERY = 5.0


@dataclass
class Body:
    plain: bytes
    settings: Settings
    expires: float

    @functools.cached_property
    def gzipped(self) -> bytes:
        return gzip.compress(self.plain, compresslevel=1)


class Reports:
    def __init__(self) -> None:
        self._bodies: dict[tuple[str, ...], Body] = {}  # by tenant, and what is closed to it
        self._listing: asyncio.Task[set[str]] | None = None
        self._listed_at = 0.0
        self._loadable: set[str] = set()

    async def _list_loadable(self, directory: Directory) -> set[str]:
        """Triton may be slow to list its repository. So only the first report waits for that."""
        if not directory.settings.loading.on_demand:
            return set()
        is_first = self._listing is None
        if not self._listing or (
            self._listing.done() and monotonic() > self._listed_at + _LIST_EVERY
        ):
            self._listed_at = monotonic()
            self._listing = asyncio.create_task(
                directory.worker.resolver.loadable(directory.settings)
            )
        if is_first:
            await asyncio.wait([self._listing], timeout=1)
        if self._listing.done():
            self._loadable = self._listing.result()
        return self._loadable

    async def body(self, directory: Directory) -> Body:
        loadable = await self._list_loadable(directory)
        now, viewer = monotonic(), (directory.tenant.name, *directory.access.closed)
        self._bodies = {
            key: body
            for key, body in self._bodies.items()
            if now < body.expires and body.settings is directory.settings
        }
        if viewer not in self._bodies:
            began = thread_time()
            plain = orjson.dumps(_report(directory, loadable), option=orjson.OPT_SERIALIZE_NUMPY)
            lasts = min(_REUSE_FACTOR * (thread_time() - began), _REUSE_AT_MOST)
            self._bodies[viewer] = Body(plain, directory.settings, now + lasts)
        return self._bodies[viewer]


def _report(directory: Directory, loadable: set[str]) -> dict[str, Any]:
    worker, tenant = directory.worker, directory.tenant
    traffic = worker.metrics.recent.read(None if tenant.sees_errors else tenant.name)
    queues, queued = worker.state_dir.worker_reports("queues"), Counter[str]()
    for of_worker in queues.values():
        queued.update(of_worker)
    report = ModelReport(directory, traffic, queued, loadable)
    models, aliases = report.models(), AliasReport(directory, traffic, report).aliases()
    refused = PublishedSettings(worker.state_dir).reloads().problem
    everything = Grouped(traffic, lambda _: True).figures(history=True)
    return {
        **summarize(directory, models, aliases, refused),
        "time": explain.wall_time(monotonic()),
        "gateway_version": _VERSION,
        "workers": len(queues),
        "tenant": tenant.name if directory.settings.tenants else None,
        "own_traffic_only": not tenant.sees_errors,
        "complete": traffic.complete,
        "history_step_seconds": STEP,
        "total": everything.get(True, NO_TRAFFIC),
        "replicas": [
            {"replica": address, "up": each.up, "since": explain.wall_time(each.since)}
            for address, each in worker.health.snapshot.replicas.items()
        ],
        "models": sick_first(models),
        "aliases": sick_first(aliases),
        "tenants": _tenants(directory, traffic),
        "events": describe_events(events.read(), tenant),
    }


def _tenants(directory: Directory, traffic: Traffic) -> list[dict[str, Any]]:
    settings, caller = directory.settings, directory.tenant
    if not settings.tenants:
        return []
    has_default = settings.auth.api_keys_file or not settings.needs_keys
    named = ({DEFAULT_TENANT: TenantSettings()} if has_default else {}) | settings.tenants
    by_tenant = Grouped(traffic, lambda series: series.tenant)
    figures, seconds = by_tenant.figures(history=True), by_tenant.total(Count.MODEL_SECONDS, MINUTE)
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
        for name, own in sorted(named.items())
        if caller.admin or name == caller.name
    ]
