"""Says how a request ended: in the metrics, the log and its span."""

import asyncio
import logging
from time import monotonic

from gateway.context import RequestContext
from gateway.errors import (
    Bug,
    DeadlineExceeded,
    GatewayError,
    InvalidRequest,
    Overloaded,
    ReplicaLost,
    Unavailable,
)
from gateway.pipeline.downstream import Downstream
from gateway.pipeline.services import Services
from gateway.telemetry.logs import fields, log
from gateway.telemetry.recent import Series
from gateway.tenants.refusals import NoTenant
from gateway.tensors.model import Model


def as_gateway_error(
    context: RequestContext, failure: Exception | asyncio.CancelledError
) -> GatewayError:
    if isinstance(failure, DeadlineExceeded) and context.deadline.left() <= 0:
        return context.deadline.expired()  # which says where the time went
    if isinstance(failure, GatewayError):
        return failure.with_traceback(None)  # its frames would keep the body in memory
    if isinstance(failure, Exception):
        return Bug(failure)
    if context.deadline.interruption:
        return context.deadline.interruption
    # Nothing else cancels a request but the server, once its time to shut down is over.
    why = "the gateway shut down (shutdown.timeout_ms)"
    if context.progress.sent:
        return ReplicaLost(
            f"{why} before Triton answered, so it may have run; retry if that is safe"
        )
    return Unavailable(f"{why} before the request could run; retry")


def start_span(services: Services, context: RequestContext, route: str) -> None:
    context.trace_headers = context.caller.trace_headers
    if services.tracing:
        context.span, context.trace_headers = services.tracing.start_span(
            route, context.trace_headers, context.progress.arrived
        )


def end_span(
    services: Services, context: RequestContext, downstream: Downstream, error: GatewayError | None
) -> None:
    if services.tracing and context.span.is_recording():
        attributes = downstream.span_attributes(error) | {
            "gateway.request_id": context.caller.request_id,
            "gateway.tenant": context.tenant.name,
            "gateway.model": context.target.name,
            "gateway.code": error.code if error else "ok",
        }
        services.tracing.end_span(context.span, context.progress.stages, attributes)


def record(services: Services, context: RequestContext, error: GatewayError | None) -> None:
    metrics, model, now = services.metrics, context.target.name, monotonic()
    code = error.code if error else "ok"
    tenant, version = context.tenant.name, _version(context)
    name, named_version = context.target.asked[0] or model, context.target.asked[1]
    alias = name if name in context.settings.aliases and not named_version else ""
    if model:
        metrics.ended[tenant, alias, model, version, code].append(now - context.progress.arrived)
    else:
        metrics.requests.add("", code)
    if tenant and not model:
        metrics.tenant_requests.add(tenant, "", code)
        # It was never resolved. If its replicas are down, the page should still show it as failing.
        known = name if isinstance(error, Unavailable) and name in services.cluster.names() else ""
        metrics.recent.add_requests(
            Series(tenant, alias, known, ""), code, [now - context.progress.arrived]
        )
    if isinstance(error, Overloaded):
        metrics.shed.add(model, error.reason)
    elif (
        context.progress.sent or code == "deadline_exceeded"
    ):  # quick refusals would hide slow answers
        metrics.stages[model, version].append(context.progress.seconds)
    kind = "shared" if error and error.shared else code  # only the log has the text of those
    skipped = 0 if context.settings.log.every_request else services.log_throttle.admit(kind, now)
    if skipped is not None:
        _log(context, error, now, skipped)


def record_first_token(services: Services, context: RequestContext, model: Model) -> None:
    if "text_output" in model.outputs:
        services.metrics.first_token.observe(monotonic() - context.progress.arrived, model.name)


def _log(context: RequestContext, error: GatewayError | None, now: float, skipped: int) -> None:
    status = error.status if error else 200
    line: dict[str, object] = {
        "request_id": context.caller.request_id,
        "tenant": context.tenant.name,
        "model": context.target.name,
        "version": _version(context),
        "status": status,
        "code": error.code if error else "ok",
        "ms": round((now - context.progress.arrived) * 1000, 1),
    }
    if subject := error.subject if isinstance(error, NoTenant) else context.subject:
        line["subject"] = subject
    # An InvalidRequest quotes the caller's data, and that caller has got its text.
    if error and (error.shared or not isinstance(error, InvalidRequest)):
        line["error"] = (error.detail or error.message)[:4000]
    if skipped:
        line["similar_skipped"] = skipped
    level = {429: logging.WARNING, 500: logging.ERROR}.get(status, logging.INFO)
    level = logging.WARNING if status > 500 else level
    cause = error.__cause__ if error and status == 500 else None
    log.log(level, "request", extra=fields(**line), exc_info=cause)


def _version(context: RequestContext) -> str:
    return context.progress.version or context.target.found_version
