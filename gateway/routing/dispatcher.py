"""Carries out the schedulers' decisions, and keeps track of this worker's calls to Triton."""

import asyncio
import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import cast

from gateway.admission.capacity import ReplicaCapacity
from gateway.admission.controller import AdmissionController
from gateway.admission.job import Decision, Permit, Refusal
from gateway.admission.scheduler import Scheduler
from gateway.routing.attempt import Attempt
from gateway.routing.call import Call, CallServices
from gateway.routing.observations import Observations
from gateway.routing.plans import Plans
from gateway.routing.stream import StreamCall
from gateway.runtime.background import cancel_all
from gateway.runtime.executor import CpuExecutor
from gateway.telemetry.metrics import Metrics
from gateway.triton import failures
from gateway.triton.mirror import MirroredCluster
from gateway.triton.published import Place
from gateway.triton.transport import Transport

_GIVE_UP_AFTER = 600.0  # seconds past the longest deadline that a caller can have
_ARRIVES_WITHIN = 0.25  # by then a call has reached Triton
_NO_TIMER = math.inf, None


class Dispatcher:
    def __init__(
        self,
        cluster: MirroredCluster,
        admission: AdmissionController,
        transport: Transport,
        executor: CpuExecutor,
        plans: Plans,
        metrics: Metrics,
    ) -> None:
        self.on_call: Callable[[Call], None] | None = None  # is told of each call to Triton
        self.on_release: Callable[[Call], None] | None = None  # and of each that has ended
        self.stirred: set[Place] = set()  # where the observations may have changed
        self.at_work = asyncio.Event()  # is set with each call for a caller
        self._cluster = cluster
        self._admission = admission
        self._metrics = metrics
        self._services = CallServices(
            transport, executor, plans, metrics, self._responded, self._release
        )
        self._loop = asyncio.get_running_loop()
        self._calls: dict[Call, Scheduler] = {}
        # Kept here, since a cycle through the attempt would keep its tensors in memory.
        self._call_of: dict[Attempt, Call] = {}
        self._timers: dict[Scheduler, tuple[float, asyncio.Handle | None]] = {}
        self._observations = defaultdict[Place, Observations](Observations)
        admission.on_change = self._tick
        cluster.in_use = lambda replica: any(c.replica is replica for c in self._calls)

    async def close(self) -> None:
        await cancel_all([call.task for call in self._calls])

    async def send(self, attempt: Attempt) -> Call:
        """Returns the attempt's call, once `attempt.answer` has the first response."""
        scheduler = self._admission.scheduler(attempt.model)
        attempt.answer = answer = self._loop.create_future()
        attempt.progress.enter("queue")
        self._carry_out(scheduler, scheduler.submit(attempt, monotonic()))
        try:
            await answer
            return self._call_of[attempt]
        except BaseException:
            if answer.done() and not answer.cancelled():
                answer.exception()  # otherwise asyncio logs that it was never retrieved
            if call := self._call_of.get(attempt):
                call.abandon()
            else:
                scheduler.cancel(attempt, monotonic())
            raise
        finally:
            self._call_of.pop(attempt, None)
            attempt.on_send = None  # it may refer back to the attempt

    @contextlib.contextmanager
    def reservation(self, address: str, keys: Iterable[str]) -> Iterator[list[ReplicaCapacity]]:
        """Keeps callers away from these models on one replica. Their calls there go on."""
        capacities = [(key, self._admission.capacity((address, key))) for key in keys]
        reserved = [(self._admission.schedulers[key], each) for key, each in capacities if each]

        def reserve(change: int) -> None:
            for scheduler, capacity in reserved:
                self._carry_out(scheduler, scheduler.reserve(capacity, change, monotonic()))

        reserve(1)
        try:
            yield [capacity for _, capacity in reserved]
        finally:
            reserve(-1)

    def _carry_out(self, scheduler: Scheduler, decisions: list[Decision]) -> None:
        for decision in decisions:
            if isinstance(decision, Permit):
                self._start(scheduler, decision)
            elif not (answer := cast(Attempt, decision.job).answer).done():
                answer.set_exception(decision.error)
        due, timer = self._timers.get(scheduler, _NO_TIMER)
        if (at := scheduler.wake_at) < due:
            if timer:
                timer.cancel()
            timer = self._loop.call_later(max(at - monotonic(), 0), self._on_timer, scheduler)
            self._timers[scheduler] = at, timer

    def _on_timer(self, scheduler: Scheduler) -> None:
        due, _ = self._timers.pop(scheduler)
        self._carry_out(scheduler, scheduler.tick(max(monotonic(), due)))  # timers may be early

    def _tick(self, scheduler: Scheduler) -> None:
        self._carry_out(scheduler, scheduler.tick(monotonic()))

    def _start(self, scheduler: Scheduler, permit: Permit) -> None:
        model, attempts = permit.lead.model, cast(list[Attempt], permit.jobs)
        for attempt in attempts:
            attempt.address, attempt.granted_at = permit.address, permit.granted_at
            attempt.progress.enter("triton")
        if not (replica := self._cluster.replicas.get(permit.address)):
            left = [
                Refusal(each, failures.NotSent("the replica has left; retry")) for each in attempts
            ]
            return self._carry_out(scheduler, [*left, *scheduler.release(permit, monotonic())])
        seen = self._observations[permit.address, model.key]
        call = (StreamCall if model.decoupled else Call)(self._services, permit, replica, seen)
        self._calls[call] = scheduler
        self._admission.called[permit.address].add(model.key)
        if not call.probe:
            self.at_work.set()
        for attempt in attempts:
            self._call_of[attempt] = call
        call.task = self._loop.create_task(self._run(call))
        return self.on_call(call) if self.on_call else None

    async def _run(self, call: Call) -> None:
        try:
            await call.run()
        finally:
            del self._calls[call]
            permit = call.permit
            self.stirred.add((permit.address, call.model.key))
            if not (call.probe or call.lead.shadow):
                answered = permit.answered_after is not None
                self._metrics.add_call(
                    call.model.name, permit.rows_by_tenant(), permit.seconds, answered
                )

    def _responded(self, call: Call) -> None:
        scheduler = self._calls[call]
        self._carry_out(scheduler, scheduler.responded(call.permit, monotonic()))

    def _release(self, call: Call) -> None:
        scheduler = self._calls[call]
        self._carry_out(scheduler, scheduler.release(call.permit, monotonic()))
        if self.on_release:
            self.on_release(call)

    def review_calls(self) -> None:
        """After a poll, or a change of the replicas."""
        now = monotonic()
        for call in list(self._calls):
            call.cancel_if_sent_before(now - call.settings.max_timeout_ms / 1000 - _GIVE_UP_AFTER)
            call.cancel_if_left_behind(now)
            # A call on a frozen replica keeps its permit, but its callers need not wait.
            if call.replica.frozen_since:
                others = bool(self._cluster.holders(call.model.name, call.version))
                if call.gives_up_on_a_frozen_replica(others):
                    call.fail(failures.lost(f"{call.replica.address} has stopped answering"))

    def left_to_triton(self, name: str) -> int:
        """How many requests have sent all their work to this model. An ensemble's never have."""
        sent_before = monotonic() - _ARRIVES_WITHIN
        return sum(
            len(call.callers())
            for call in self._calls
            if call.model.name == name and call.permit.granted_at < sent_before
            if not (call.model.steps or call.probe or call.lead.piece)
        )

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def busy_models(self) -> set[str]:
        """The keys of those that have calls, or may have jobs that wait."""
        return {each.key for each in (*self._calls.values(), *self._timers)}

    def take_observations(self, everything: bool) -> dict[Place, Observations | None]:
        """What finished and running calls show, where that may have changed since the last time."""
        running = {(call.permit.address, call.model.key) for call in self._calls}
        places = self.stirred.union(running, self._observations if everything else ())
        self.stirred = set()
        found: dict[Place, Observations | None] = {}
        for place in places:
            past = found[place] = self._observations.get(place)
            if not (capacity := self._admission.capacity(place)):
                found[place] = None
                self._observations.pop(place, None)
            elif past:
                past.ejected_until = capacity.ejection.until
        inside = [call for call in self._calls if not call.permit.released_at]
        copies = {
            place: dataclasses.replace(found[place] or Observations())
            for place in {(call.permit.address, call.model.key) for call in inside}
        }
        found |= copies
        for call in inside:
            seen = copies[call.permit.address, call.model.key]
            seen.inside += not call.probe
            seen.last_deadline = max(seen.last_deadline, call.deadline)
            if since := call.waiting_since:
                seen.waiting_since = min(seen.waiting_since or since, since)
        return found
