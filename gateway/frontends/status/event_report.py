"""The events in /status. No I/O."""

from datetime import UTC, datetime
from typing import Any

from gateway.telemetry.events import Event
from gateway.tenants.tenant import Tenant

_SHOWN = 100
# When Triton starts, all its models change at once. One line for each would hide why it started.
_MANY, _AT_ONCE = 5, 15.0


def describe_events(events: list[Event], tenant: Tenant) -> list[dict[str, Any]]:
    """The newest first."""
    runs: list[list[Event]] = []
    latest: dict[object, list[Event]] = {}
    for event in reversed(events):
        if event.model and not tenant.may_use(event.model):
            continue
        key = event.text, event.replica
        run = latest.get(key) if event.model else None
        if run and run[-1].at - event.at < _AT_ONCE:
            run.append(event)
        elif len(runs) == _SHOWN:
            break
        else:
            runs.append([event])
            latest[key] = runs[-1]

    lines: list[tuple[Event, list[str]]] = []
    for run in runs:
        names = sorted({event.model for event in run})
        lines += [(run[0], names)] if len(names) > _MANY else [(event, []) for event in run]
    lines.sort(key=lambda line: -line[0].at)
    return [_describe(event, names, tenant.sees_errors) for event, names in lines[:_SHOWN]]


def _describe(event: Event, names: list[str], quote: bool) -> dict[str, Any]:
    message = event.text
    if names:
        message = f"each of {len(names)} models {message}"
    elif event.model:
        version = f" version {event.version}" if event.version else ""
        message = f'model "{event.model}"{version} {message}'
    return {
        "at": datetime.fromtimestamp(event.at, UTC).isoformat(timespec="milliseconds"),
        "kind": event.kind,
        "warning": event.warning,
        "message": message,
        "detail": event.detail if quote and event.detail and not names else None,
        "models": names or [event.model] * bool(event.model),
        "replica": event.replica or None,
    }
