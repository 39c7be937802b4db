"""Every load and unload passes through here, to the log, the metrics and the status page."""

import enum
import logging
from dataclasses import dataclass

from gateway.errors import GatewayError
from gateway.telemetry.events import events
from gateway.telemetry.logs import fields, log
from gateway.telemetry.metrics import Metrics


class Why(enum.StrEnum):
    ADMIN = enum.auto()
    REQUEST = enum.auto()
    RESTORE = enum.auto()
    HEAL = enum.auto()
    ROOM = enum.auto()
    IDLE = enum.auto()


_WORDS = {
    Why.ADMIN: "for an admin",
    Why.REQUEST: "for a request",
    Why.RESTORE: "to bring the replica in line with the others",
    Why.HEAL: "to cure a fault",
    Why.ROOM: "to make room",
    Why.IDLE: "for being idle",
}


@dataclass(frozen=True, slots=True)
class Event:
    action: str  # load or unload
    model: str
    replica: str
    why: Why
    seconds: float
    error: GatewayError | None = None


def record_event(metrics: Metrics, event: Event) -> None:
    action, model, error = event.action, event.model, event.error
    result = "error" if error else "ok"
    if action == "load":
        metrics.model_loads.add(model, result)
    elif not error:
        metrics.model_unloads.add(model, event.why.value)
    details = {"error": (error.detail or error.message)[:4000]} if error else {}
    text = f"{'could not be' if error else 'was'} {action}ed {_WORDS[event.why]}"
    detail = details.get("error", "")
    events.add("load", text, detail, warning=bool(error), model=model, replica=event.replica)
    log.log(
        logging.WARNING if error else logging.INFO,
        'model "%s" %s',
        *(model, text),
        extra=fields(
            event=action,
            model=model,
            replica=event.replica,
            why=event.why,
            result=result,
            ms=round(event.seconds * 1000, 1),
            **details,
        ),
    )
