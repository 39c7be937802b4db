"""A worker's side of rollouts: those that run now, and their tallies for the coordinator."""

from time import monotonic
from weakref import WeakKeyDictionary

from gateway.admission.controller import AdmissionController
from gateway.admission.cpu import CpuLoad
from gateway.config.settings import Settings
from gateway.health.worker_news import QUEUED
from gateway.rollouts.published import STAGES, TALLY
from gateway.rollouts.spare import Crowding
from gateway.rollouts.tally import Tally
from gateway.rollouts.targets import stage_of
from gateway.rollouts.trial import Trial
from gateway.routing.aliases import leads_through
from gateway.routing.call import Call
from gateway.routing.dispatcher import Dispatcher
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.executor import CpuExecutor
from gateway.runtime.link import Link
from gateway.runtime.setup import WORKERS
from gateway.tensors.model import Model
from gateway.triton.mirror import MirroredCluster, MirroredReplica

_FULL_FOR = 0.02  # seconds for which a finding of full load holds
_AT_ONCE_EVERY = 0.002  # bad news does not wait for the worker's tick


class Trials:
    def __init__(
        self,
        link: Link,
        cluster: MirroredCluster,
        admission: AdmissionController,
        dispatcher: Dispatcher,
        cpu: CpuLoad,
    ) -> None:
        self.by_name: dict[str, list[Trial]] = {}  # by each name that leads to them
        # For shadows. They use none of the callers' threads and bytes.
        self.dispatcher, self.executor, self.tasks = dispatcher, CpuExecutor(), BackgroundTasks()
        self.held_bytes = 0
        self._link, self._cluster, self._admission, self._cpu = link, cluster, admission, cpu
        self._running: dict[str, Trial] = {}
        self._crowding = WeakKeyDictionary[MirroredReplica, Crowding]()
        self._reported_at = 0.0

    async def close(self) -> None:
        await self.tasks.close()
        self.executor.close()

    def follow(self, settings: Settings) -> None:
        before, self._running, self.by_name = self._running, {}, {}
        for name, rollout in settings.rollouts.items():
            if (stage := stage_of(name, rollout, self._link.board[STAGES])) and stage.runs:
                trial = before.get(name)
                if not trial or (trial.stage.key, trial.stage.weight) != (stage.key, stage.weight):
                    trial = Trial(name, rollout, stage)
                trial.rollout, trial.stage, self._running[name] = rollout, stage, trial
        for name in settings.aliases if self._running else ():
            if reached := leads_through(settings.aliases, name) & self._running.keys():
                self.by_name[name] = [self._running[each] for each in reached]
        self.dispatcher.on_release = self._time if self._running else None

    def report(self) -> None:
        """Call it often."""
        for trial in self._running.values():
            if trial.tally and self._link.connected:
                tally, trial.tally = trial.tally, Tally()
                self._link.tell(TALLY, trial.name, trial.stage.key, trial.stage.weight, tally)

    def report_bad_news(self) -> None:
        if (now := monotonic()) > self._reported_at + _AT_ONCE_EVERY:
            self._reported_at = now
            self.report()

    def may_shadow(self, trial: Trial, old: Model, new: Model) -> bool:
        sharers = trial.stage.gateways * max(len(self._link.board.get(WORKERS)), 1)
        is_full, now = self._is_full(old, new), monotonic()
        if not (admitted := trial.allowance.admits(is_full, sharers, now)) and is_full:
            trial.rests_until = now + _FULL_FOR
        return admitted

    def _is_full(self, old: Model, new: Model) -> bool:
        """Triton's counters are up to half a second old, so it also looks at what waits now."""
        if self._cpu.wait() or self._link.board[QUEUED]:
            return True
        if (scheduler := self._admission.schedulers.get(old.key)) and (
            scheduler.queued or any(c.load >= old.capacity for c in scheduler.replicas.values())
        ):
            return True
        holders = self._cluster.holders(new.name, new.version)
        own = {new.key, *new.steps}.difference(old.steps)
        return any(self._crowding.setdefault(r, Crowding()).of(r.catalog, own) for r in holders)

    def _time(self, call: Call) -> None:
        """A call whose caller has left counts here, or a slow version would have no times."""
        permit = call.permit
        if permit.answered_after is None or call.probe:
            return
        per_row = permit.seconds / max(sum([each.rows for each in call.attempts]), 1)
        for attempt in call.attempts:
            attempt.progress.ran += permit.ran
            attempt.progress.cost += per_row * attempt.rows
            name, version = attempt.asked
            if attempt.answer.cancelled() and not (version or attempt.piece):
                for trial in self.by_name.get(name, ()):
                    is_new = trial.is_new(call.model.name, call.model.version)
                    if is_new is not None and not trial.shadows:
                        trial.add_answer(is_new)
                        trial.side(is_new).add_time(permit.ran, per_row * attempt.rows)
