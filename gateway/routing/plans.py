"""What a model's config and the settings allow for its requests, worked out once."""

from functools import partial
from time import monotonic
from typing import NamedTuple

from gateway.config.settings import Settings
from gateway.routing.merge_rules import why_not_merged
from gateway.runtime.notes import Notes
from gateway.telemetry.logs import fields, log
from gateway.tensors.model import Model

_STOPPED = "the reply to a merged call could not be shared out"
_LASTS = 1.0  # seconds; another worker may stop the merging meanwhile


class Plan(NamedTuple):
    may_run_twice: bool
    why_not_merged: str  # empty if it is merged


class Plans:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._known: dict[str, tuple[Plan, Model, Settings, float]] = {}  # by model key

    def of(self, model: Model, settings: Settings) -> Plan:
        known, now = self._known.get(model.key), monotonic()
        if known and known[1] is model and known[2] is settings and now < known[3]:
            return known[0]
        why = why_not_merged(model, settings)
        if not why and (_STOPPED, model.key) in self._notes:
            why = f"{_STOPPED}; see the log"
        plan = Plan(settings.allows_retry(model.names), why)
        self._known[model.key] = plan, model, settings, now + _LASTS
        return plan

    def stop_merging(self, model: Model, why: str) -> None:
        self._known.pop(model.key, None)
        text, details = (
            'model "%s" is no longer merged: %s',
            fields(model=model.name, version=model.version),
        )
        self._notes.add(
            (_STOPPED, model.key), partial(log.warning, text, model.name, why, extra=details)
        )
