"""The health routes and /metrics."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.errors import Forbidden, NotFound, Unavailable
from gateway.frontends.http.caller import directory_of
from gateway.frontends.http.headers import stated_timeout
from gateway.frontends.status.deep_report import describe_problem, describe_replica
from gateway.frontends.status.problems import problem_for
from gateway.telemetry.reports import SCRAPE
from gateway.triton.restrictions import Protocol
from gateway.worker import Worker

router = APIRouter(tags=["health"])

_DEEP_TIMEOUT = 5.0


def _answer(request: Request, problem: str, details: dict[str, Any] | None = None) -> Response:
    body: dict[str, Any] = {"status": "unavailable" if problem else "ok"}
    if problem:
        said = problem if request.state.trusted else "unavailable"
        request_id = request.state.exchange.request_id
        body |= {"error": said, "code": Unavailable.code, "request_id": request_id}
    if request.state.trusted:
        body |= details or {}
    return JSONResponse(body, 503 if problem else 200, {"retry-after": "1"} if problem else None)


def _as_told(request: Request, problem: str) -> str:
    if not problem:
        return ""
    tenant = directory_of(request).for_reports().tenant
    return problem_for(tenant, request.state.worker.health, problem)


@router.get("/health/live")
@router.get("/v2/health/live")
async def live(request: Request) -> Response:
    """200 while the gateway's own loop runs, whatever Triton does."""
    return _answer(request, "", {"live": True})


@router.get("/health/ready")
@router.get("/v2/health/ready")
async def ready(request: Request) -> Response:
    """200 if every required model answers on some replica, and the gateway is not draining."""
    problem = _as_told(request, await request.state.worker.health.why_not_ready_now())
    return _answer(request, problem, {"ready": not problem})


@router.get("/health/triton")
async def triton(request: Request) -> Response:
    """503 if Triton should be restarted, and for no other reason."""
    problem = _as_told(request, request.state.worker.health.snapshot.needs_restart())
    return _answer(request, problem)


@router.get("/health/deep")
async def deep(request: Request, model: str = "") -> Response:
    """Runs each probe that works, now and on every replica. Concurrent calls share it."""
    worker: Worker = request.state.worker
    directory = directory_of(request)
    tenant, allows = directory.for_reports().tenant, directory.access.allows
    monitor, quote = worker.health, tenant.sees_errors
    may_probe = request.state.trusted and allows(Protocol.HEALTH) and allows(Protocol.INFERENCE)
    if not (may_probe and monitor.has_coordinator):
        return _answer(request, _as_told(request, monitor.why_not_ready()))
    if model and not (tenant.may_use(model) and model in monitor.snapshot.names()):
        if await directory.cold(model):  # a probe loads nothing
            await directory.require_ready(model, "")
            return _answer(request, "", {"replicas": {}})
        model = (await directory.find(model)).name
    shown = model.__eq__ if model else tenant.may_use
    if request.headers.get("x-timeout-ms"):
        timeout = stated_timeout(request.state.exchange)
    else:
        costs = [health.probes.cost for health in monitor.snapshot.all_models()]
        timeout = _DEEP_TIMEOUT + 6 * max(costs, default=0)
    failing = await monitor.probe_now(
        model, min(timeout, request.state.exchange.settings.max_timeout_ms / 1000)
    )

    snapshot = monitor.snapshot
    problems = [] if model else [a + " is down" for a, r in snapshot.replicas.items() if not r.up]
    for address, key in sorted(failing):
        name = snapshot.replicas[address].models[key].name
        if shown(name) or tenant.may_use(name):  # a step is probed through its ensembles
            problems.append(describe_problem(snapshot, address, key, quote))
    if not (model or problems) and snapshot.not_ready:
        problems.append(problem_for(tenant, monitor, snapshot.not_ready))
    details = {a: describe_replica(each, shown, tenant) for a, each in snapshot.replicas.items()}
    return _answer(request, "; ".join(problems[:5]), {"replicas": details})


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Prometheus metrics, summed over all workers."""
    worker: Worker = request.state.worker
    settings = request.state.exchange.settings
    if settings.tenants and settings.needs_keys and not request.state.tenant.admin:
        raise Forbidden(
            "/metrics shows every tenant and model, so only an admin may read it; use the key of a "
            "tenant that has admin: true, or scrape metrics.port, which needs no key"
        )
    if settings.metrics.port:
        raise NotFound("/metrics has been moved to a port of its own (metrics.port)")
    worker.report_now()
    text = await worker.link.ask(SCRAPE)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
