"""The events in /status. No I/O."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from gateway.frontends.status.model_report import name_order
from gateway.telemetry.events import Event
from gateway.tenants.tenant import Tenant

_SHOWN = 100
# When Triton starts, all its models change at once. One line for each would hide why it started.
_MANY, _AT_ONCE = 4, 15.0
_PLURALS = {"is": "are", "was": "were", "has": "have"}


def describe_events(events: list[Event], tenant: Tenant) -> list[dict[str, Any]]:
    """The newest first."""
    runs: list[list[Event]] = []
    open_runs: dict[str, list[Event]] = {}  # by text
    for event in _said_once(
        [e for e in reversed(events) if not e.model or tenant.may_use(e.model)]
    ):
        run = open_runs.get(event.text) if event.model and event.kind != "rollout" else None
        if run and run[-1].at - event.at < _AT_ONCE:
            run.append(event)
        elif len(runs) == _SHOWN:
            break
        else:
            runs.append([event])
            if event.warning:  # what came before a fault is not joined with what came after
                open_runs.clear()
            open_runs[event.text] = runs[-1]

    lines: list[tuple[Event, list[str]]] = []
    for run in runs:
        names = sorted({event.model for event in run}, key=name_order)
        if len(names) > _MANY:
            replica = run[0].replica if all(e.replica == run[0].replica for e in run) else ""
            lines.append((run[0]._replace(replica=replica), names))
        else:
            lines += [(event, []) for event in run]
    lines.sort(key=lambda line: -line[0].at)
    return [_describe(event, names, tenant.sees_errors) for event, names in lines[:_SHOWN]]


def _said_once(events: list[Event]) -> Iterator[Event]:
    """Health notices every load. The gateway's own loads have a second event, which says why."""
    with_why: defaultdict[tuple[str, str], list[Event]] = defaultdict(list)
    for event in events:
        if event.kind == "load" and not event.version:
            with_why[event.model, event.replica].append(event)
    for event in events:
        noticed = event.kind == "load" and event.version
        twins = with_why[event.model, event.replica] if noticed else ()
        if not any(
            abs(e.at - event.at) < _AT_ONCE and e.text.startswith(event.text) for e in twins
        ):
            yield event


def _describe(event: Event, names: list[str], quote: bool) -> dict[str, Any]:
    message = event.text
    if names:
        verb, _, rest = message.partition(" ")
        message = f"{len(names)} models {_PLURALS.get(verb, verb)} {rest}"
    elif event.kind == "rollout":
        message = f'rollout "{event.model}" {message}'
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
