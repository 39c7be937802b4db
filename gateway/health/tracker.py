"""Follows one model on one replica: turns Triton's counters into facts about its health."""

import asyncio
from dataclasses import dataclass, field

from gateway.health.state import HealthRules, ModelHealth, ProbeStatus, State
from gateway.routing.observations import Observations
from gateway.tensors.model import Model, Timing
from gateway.triton.catalog import Counters
from gateway.triton.replica import Replica

_BACKLOG = 1.0  # a step's queue time above this explains why its ensemble is waiting
_COUNTED_WITHIN = 1.0  # Triton's counters may show a probe this long after it ended
# A decoupled model that finishes a request faster than this has only accepted it. The
# responses come later.
_ACCEPT_ONLY_TIME = 0.1


@dataclass(slots=True)
class ModelTracker:
    """A tracker is replaced when its model is reloaded or Triton restarts."""

    replica: Replica
    model: Model
    rules: HealthRules
    health: ModelHealth
    observations: Observations = field(default_factory=Observations)
    probe: asyncio.Task[None] | None = None
    probe_sent: float = 0.0
    _epoch: int = field(init=False)
    _counters: Counters = field(init=False)

    def __post_init__(self) -> None:
        self._epoch = self.replica.epoch
        self._counters = self.replica.catalog.counters[self.model.name]

    @property
    def probe_running(self) -> bool:
        return self.probe is not None and not self.probe.done()

    @property
    def batch_group(self) -> set[str]:
        return {self.model.name, *self.model.steps}

    def same_triton(self, replica: Replica) -> bool:
        return replica is self.replica and replica.epoch == self._epoch

    def reloaded(self, model: Model) -> bool:
        counters = self.replica.catalog.counters[model.name]
        return model != self.model or counters.restarted_since(self._counters)

    def update(self, observations: Observations, ensemble_serves: bool, now: float) -> None:
        """`ensemble_serves`: an ensemble that has this model as a step has completed a request."""
        self.observations = observations
        health, catalog = self.health, self.replica.catalog
        earlier, self._counters = self._counters, catalog.counters[self.model.name]
        executions = self._counters.executions - earlier.executions
        steps = [catalog.timings[step] for step in self.model.steps if step in catalog.timings]
        if self._counters.failures > earlier.failures:
            health.saw_failures(now, unexplained=not (executions or steps or self._probed(now)))
        if executions:
            self._count(executions, catalog.timing(self.model) or Timing(0.0, 0.0), now)
        elif any(step.queue > _BACKLOG for step in steps):
            health.saw_progress(now)
        if health.probe_status == ProbeStatus.INDIRECT and health.answers:
            health.serves |= ensemble_serves
        health.update(observations, self.rules, now)
        health.late &= health.state == State.ABSENT

    def _probed(self, now: float) -> bool:
        return self.probe_running or now - self.health.probe_ended < _COUNTED_WITHIN

    def _count(self, executions: int, timing: Timing, now: float) -> None:
        only_probes = self._probed(now) and executions <= self.rules.probes_in_a_round
        only_accepted = self.model.decoupled and timing.queue + timing.execution < _ACCEPT_ONLY_TIME
        if only_accepted and (self.observations.busy or only_probes):
            return  # these are the gateway's requests, so their responses will show progress
        # If probes have been passing, a slow one has hung. It must not raise the hang threshold.
        hung_probe = only_probes and self.health.consecutive_passes > self.rules.probes_in_a_round
        self.health.saw_progress(now, 0.0 if hung_probe else timing.execution)
