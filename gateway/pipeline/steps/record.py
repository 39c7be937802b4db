"""The metrics and the log line of a finished inference request."""

import logging
from time import monotonic

from gateway.context import RequestContext
from gateway.errors import GatewayError, InvalidRequest, Overloaded
from gateway.telemetry.logs import Throttle, fields, log
from gateway.telemetry.metrics import Metrics


class Records:
    def __init__(self, metrics: Metrics, every_request: bool) -> None:
        self._metrics = metrics
        self._every_request = every_request
        self._throttle = Throttle()

    def add(
        self, context: RequestContext, spent: dict[str, float], error: GatewayError | None
    ) -> None:
        metrics, model, now = self._metrics, context.model, monotonic()
        code = error.code if error else "ok"
        metrics.requests(model, code).inc()
        if isinstance(error, Overloaded):
            metrics.shed(model, error.reason).inc()
        elif context.sent or code == "deadline_exceeded":  # quick refusals would flatter latency
            metrics.timings.pending[model].append(spent)
        skipped = 0 if self._every_request else self._throttle.admit(code, now)
        if skipped is not None:
            _log(context, error, now, skipped)


def _log(context: RequestContext, error: GatewayError | None, now: float, skipped: int) -> None:
    status = error.status if error else 200
    line: dict[str, object] = {
        "request_id": context.id,
        "model": context.model,
        "status": status,
        "code": error.code if error else "ok",
        "ms": round((now - context.arrived) * 1000, 1),
    }
    if error and not isinstance(error, InvalidRequest):  # that one quotes the caller's data
        line["error"] = (error.detail or error.message)[:4000]
    if skipped:
        line["similar_skipped"] = skipped
    level = {429: logging.WARNING, 500: logging.ERROR}.get(status, logging.INFO)
    level = logging.WARNING if status > 500 else level
    cause = error.__cause__ if error and status == 500 else None
    log.log(level, "request", extra=fields(**line), exc_info=cause)
