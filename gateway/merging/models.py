"""Keeps a Merger for each version of a model that is merged, and knows why the others are not."""

import functools
from collections import Counter
from time import monotonic

from gateway.admission.controller import AdmissionController
from gateway.config.settings import Settings
from gateway.merging.merger import Merger
from gateway.merging.rules import why_not_merged
from gateway.merging.sender import Sender
from gateway.routing.router import Router
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.executor import CpuExecutor
from gateway.runtime.state_dir import SharedStateDir
from gateway.telemetry.logs import fields, log
from gateway.telemetry.metrics import Metrics
from gateway.tensors.model import Model

_STOPPED = "the reply to a merged call could not be shared out"
_DECIDED_FOR = 1.0  # seconds; another worker may stop the merging meanwhile


class MergedModels:
    def __init__(
        self,
        admission: AdmissionController,
        router: Router,
        executor: CpuExecutor,
        metrics: Metrics,
        state_dir: SharedStateDir,
    ) -> None:
        self._admission = admission
        self._new_sender = functools.partial(Sender, router, executor, metrics, self._stop)
        self._state_dir = state_dir
        self._background = BackgroundTasks()
        self._mergers: dict[str, Merger] = {}  # by model key
        self._decided: dict[str, tuple[Model, Settings, Merger | None, float]] = {}

    async def close(self) -> None:
        await self._background.close()

    def merger(self, model: Model, settings: Settings) -> Merger | None:
        decided = self._decided.get(model.key)
        if decided and decided[0] is model and decided[1] is settings and monotonic() < decided[3]:
            return decided[2]
        merger = None
        if not self.why_not(model, settings):
            merger = self._mergers.get(model.key) or self._mergers.setdefault(
                model.key, Merger(self._admission, self._new_sender(), self._background)
            )
        self._decided[model.key] = model, settings, merger, monotonic() + _DECIDED_FOR
        return merger

    def why_not(self, model: Model, settings: Settings) -> str:
        """Empty if the model is merged."""
        why = why_not_merged(model, settings)
        stopped = not why and self._state_dir.has_happened(_STOPPED, model.key)
        return f"{_STOPPED}; see the log" if stopped else why

    def count(self, queued: Counter[str], inflight: Counter[str]) -> None:
        """Turns the counts of calls, by model, into counts of requests."""
        for key, merger in self._mergers.items():
            name, (waiting, inside) = key.rpartition("/")[0], merger.extra_requests()
            queued[name] += waiting
            inflight[name] += inside

    def _stop(self, model: Model, why: str) -> None:
        self._decided.pop(model.key, None)
        if self._state_dir.first_time(_STOPPED, model.key):
            details = fields(model=model.name, version=model.version)
            log.warning('model "%s" is no longer merged: %s', model.name, why, extra=details)
