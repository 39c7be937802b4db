"""How long a job would wait in a model's queue, and whether it is refused for that. No I/O."""

import math
from collections.abc import Callable, Hashable

from gateway.admission import refusals
from gateway.admission.fair_queue import FairQueue
from gateway.admission.forecast import Forecast, forecast
from gateway.admission.job import Job, Refusal
from gateway.admission.placement import Replicas, time_to_answer
from gateway.admission.priority import Priority
from gateway.admission.replies import LONGEST_WAIT
from gateway.errors import GatewayError, Overloaded

_FORECAST_LASTS = 0.02
_MARGIN_ON_ARRIVAL = 1.15  # so that a job that was let in is seldom refused later
_REFUSE_BEFORE_DEADLINE = 0.05  # a job that waits for a probe


class Shedding:
    def __init__(
        self, model: str, replicas: Replicas, waiting: FairQueue, cpu_wait: Callable[[], float]
    ) -> None:
        self.model = model
        self.replicas = replicas
        self._waiting = waiting
        self._cpu_wait = cpu_wait
        self._forecasts: dict[Hashable, Forecast] = {}
        self._forecast_at = self._paused_at = 0.0
        self._settings: object = None
        self._max_wait = math.inf  # under those settings

    def max_wait(self, job: Job) -> float:
        if (settings := job.settings) is not self._settings:
            limit_ms = settings.for_model(self.model).max_queue_ms or settings.max_queue_ms
            self._settings, self._max_wait = settings, limit_ms / 1000 if limit_ms else math.inf
        return self._max_wait

    def on_arrival(self, job: Job, waiting: int, now: float) -> GatewayError | None:
        """For a job that would queue, where so many wait."""
        if not self.replicas.candidates(job, now):
            return self.replicas.unavailable(self.model)
        # Work that has begun may use as much room again.
        most = job.settings.limits.max_queued_requests * (1 + job.committed)
        if waiting >= most and not self._waiting.first_to_shed(job, now):
            return self.full(job, waiting, now)
        if job.committed or not (expected := self.forecast(job, now)).measured:
            return None
        jobs, items = self._ahead_of(job, now)
        if (wait := expected.wait(jobs + 1, items + job.work)) > self.max_wait(job):
            return refusals.over_max_wait(self.model, self.max_wait(job), wait)
        needed = self._needed(job, jobs, items, now)
        needed = needed * (_MARGIN_ON_ARRIVAL if jobs else 1) + self._cpu_wait()
        return self.too_late(job, needed, jobs, items, now) if now + needed > job.deadline else None

    def overdue(self, short_of_room: bool, now: float) -> list[Refusal]:
        """Those that have waited too long, or were let in on an estimate that no longer holds."""
        ahead: dict[Hashable, tuple[int, float]] = {}  # jobs and items, by their replicas
        longest: dict[Hashable, tuple[Forecast, float]] = {}  # spares most jobs the full check
        overdue, paused = [], self.replicas.paused
        for job in self._waiting:
            jobs, items = ahead.get(job.replicas, (0, 0))
            if (kind := (job.replicas, job.cost, job.size_class)) not in longest:
                patient = Job(job.settings, job.model, math.inf)
                patient.cost, patient.weight = job.cost, job.weight
                answer = time_to_answer(patient, self.replicas.candidates(job, now), now, False)
                longest[kind] = self.forecast(job, now), answer
            expected, answer = longest[kind]
            error = self._waited_too_long(job, paused, short_of_room, now)
            at_risk = now + expected.certain_wait(jobs, items) + answer > job.deadline > now
            if at_risk and not (error or job.committed):
                needed = self._needed(job, jobs, items, now)
                if now + needed > job.deadline:
                    error = self.too_late(job, needed, jobs, items, now)
            if error:
                overdue.append(Refusal(job, error))
            else:
                ahead[job.replicas] = jobs + 1, items + job.work
        return overdue

    def _waited_too_long(
        self, job: Job, paused: bool, short_of_room: bool, now: float
    ) -> GatewayError | None:
        if paused and all(each.pauses(job, now) for each in self.replicas.candidates(job, now)):
            self._paused_at = now  # that is no overload, so `max_queue_ms` does not count it
            late = now > job.deadline - _REFUSE_BEFORE_DEADLINE
            return refusals.being_probed(self.model) if late else None
        waited = now - job.queued_at
        if (
            short_of_room
            and job.needs_room
            and waited > LONGEST_WAIT * (job.deadline - job.queued_at)
        ):
            return refusals.no_room(self.model)
        if (
            waited > (most := self.max_wait(job))
            and now > self._paused_at + most
            and not job.committed
        ):
            wait = self.forecast(job, now).wait(*self._ahead_of(job, now))
            return refusals.over_max_wait(self.model, most, wait)
        return None

    def forecast(self, job: Job, now: float, more: int = 0) -> Forecast:
        """For the replicas that the job may go to, and for `more` jobs besides those that wait."""
        per_call = 1 if job.merge_key is None else job.model.max_batch
        if more:
            return forecast(
                self.replicas.candidates(job, now), self._waiting.length + more, per_call, now
            )
        if now - self._forecast_at > _FORECAST_LASTS:
            self._forecasts, self._forecast_at = {}, now
        if (kind := (job.replicas, per_call)) not in self._forecasts:
            self._forecasts[kind] = self.forecast(job, now, 1)
        return self._forecasts[kind]

    def _ahead_of(self, job: Job, now: float) -> tuple[float, float]:
        """The jobs and the batch items that would be served before a new job."""
        jobs, items = self._waiting.ahead_of(job, now)
        # Other workers do not say what their deadlines are, so they are taken to be like ours.
        if self.replicas.capped and jobs and job.priority >= Priority.NORMAL:
            caps = [capacity.cap for capacity in self.replicas.values() if capacity.cap]
            jobs *= 1 + max(cap.queued_elsewhere(now) for cap in caps) / self._waiting.length
        return jobs, items

    def _needed(self, job: Job, jobs: float, items: float, now: float) -> float:
        """The seconds until the job is answered, behind so many others."""
        wait = self.forecast(job, now).certain_wait(jobs, items)
        return wait + time_to_answer(job, self.replicas.candidates(job, now), now, at_best=not jobs)

    def too_late(
        self, job: Job, needed: float, jobs: float, items: float, now: float
    ) -> Overloaded:
        expected, left = self.forecast(job, now), job.deadline - now
        wait, certain = expected.wait(jobs, items), expected.certain_wait(jobs, items)
        fit = expected.jobs_within(left - (needed - certain), job.work)
        return refusals.too_late(self.model, needed - certain + wait, left, wait, jobs, fit)

    def full(self, job: Job, waiting: int, now: float) -> Overloaded:
        last = Job(job.settings, job.model, math.inf, tenant=job.tenant)
        wait = self.forecast(job, now).wait(*self._ahead_of(last, now))
        return refusals.queue_full(self.model, waiting, wait)
