"""Runs attempts, and keeps track of all that this worker has inside Triton."""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import Callable
from time import monotonic

from gateway.admission.controller import AdmissionController
from gateway.routing.attempt import Attempt
from gateway.routing.observations import Observations
from gateway.runtime.background import cancel_all
from gateway.telemetry.usage import Usage
from gateway.triton import failures
from gateway.triton.cluster import Cluster
from gateway.triton.transport import Transport

_GIVE_UP_AFTER = 600.0  # seconds past the longest deadline that a caller can have
_ARRIVES_WITHIN = 0.25  # by then a call has reached Triton


class InflightAttempts:
    def __init__(
        self, cluster: Cluster, admission: AdmissionController, transport: Transport, usage: Usage
    ) -> None:
        self.on_call: Callable[[Attempt], None] | None = None  # is told of each call to Triton
        self._cluster = cluster
        self._admission = admission
        self._transport = transport
        self._usage = usage
        self._attempts: set[Attempt] = set()
        self._observations: defaultdict[tuple[str, str], Observations] = defaultdict(Observations)
        self._used = False
        cluster.on_change = self._follow_cluster
        cluster.in_use = lambda replica: any(each.replica is replica for each in self._attempts)

    async def close(self) -> None:
        await cancel_all([attempt.task for attempt in self._attempts])

    async def send(self, attempt: Attempt) -> None:
        """Waits for a permit, calls Triton, and returns once the first response has come."""
        attempt.context.claim.cancel_reply()  # a retry must not keep room that it cannot use yet
        attempt.context.enter("queue")
        await self._admission.admit(attempt.model, attempt)
        waiting_since, forecast = attempt.granted_at, attempt.context.forecast
        if forecast and forecast.needs_room:
            try:
                await forecast.queue.reserve(attempt.context.claim, forecast, attempt)
            except BaseException:
                self._admission.release(attempt.model, attempt)
                raise
            waiting_since = monotonic()
        attempt.context.enter("triton")
        replica = self._cluster.replicas.get(attempt.address)
        if replica is None:
            self._admission.release(attempt.model, attempt)
            raise failures.NotSent("the replica has left; retry")
        attempt.replica, attempt.waiting_since = replica, waiting_since
        attempt.on_release = self._release
        self._attempts.add(attempt)
        self._used = True
        attempt.task = attempt.first.get_loop().create_task(self._run(attempt))
        if self.on_call:
            self.on_call(attempt)
        try:
            await attempt.first
        except BaseException:
            attempt.abandon()
            raise
        if attempt.model.decoupled and not attempt.released_at:
            self._admission.stream_began(attempt.model, attempt)

    async def _run(self, attempt: Attempt) -> None:
        observations = self._observations[attempt.address, attempt.model.key]
        try:
            await attempt.run(self._transport, observations)
        except asyncio.CancelledError:  # which is also how gRPC reports that its channel was closed
            attempt.fail(failures.lost(f"the call to {attempt.address} was cancelled"))
            raise
        finally:
            self._attempts.discard(attempt)
            self._used = True
            attempt.release()
            if not attempt.probe:
                rows = attempt.context.rows_by_tenant or {attempt.tenant: attempt.request.rows}
                answered = attempt.answered_after is not None
                self._usage.add_call(attempt.model.name, rows, attempt.seconds, answered)

    def _release(self, attempt: Attempt) -> None:
        self._admission.release(attempt.model, attempt, attempt.answered_after)

    def _follow_cluster(self) -> None:
        self._admission.follow_cluster()
        now = monotonic()
        for attempt in self._attempts:
            longest = attempt.settings.max_timeout_ms / 1000 + _GIVE_UP_AFTER
            attempt.cancel_if_sent_before(now - longest)
            attempt.cancel_if_left_behind(now)
            # An attempt on a frozen replica keeps its permit, but its caller need not wait.
            if attempt.replica.frozen_since:
                others = bool(self._cluster.holders(attempt.model.name, attempt.version))
                if attempt.gives_up_on_a_frozen_replica(others):
                    attempt.fail(failures.lost(f"{attempt.address} has stopped answering"))

    def left_to_triton(self, name: str) -> int:
        """How many requests have sent all their work to this model. An ensemble's never have."""
        sent_before = monotonic() - _ARRIVES_WITHIN
        return sum(
            each.context.callers
            for each in self._attempts
            if each.model.name == name and each.granted_at < sent_before
            if not (
                each.model.steps or each.probe or each.context.in_pieces or each.has_no_caller()
            )
        )

    @property
    def unchanged(self) -> bool:
        """Whether `observations` would give what it gave last time."""
        return not self._used

    def observations(self) -> dict[tuple[str, str], Observations]:
        """What finished and running attempts show, by replica and model key."""
        found, self._used = {}, bool(self._attempts)
        for (address, key), past in list(self._observations.items()):
            queue = self._admission.queues.get(key)
            if capacity := queue and queue.capacities.get(address):
                past.ejected_until = capacity.ejection.until
                found[address, key] = past
            else:
                del self._observations[address, key]
        inside = [attempt for attempt in self._attempts if not attempt.released_at]
        for place in {(attempt.address, attempt.model.key) for attempt in inside}:
            found[place] = dataclasses.replace(found.get(place) or Observations())
        for attempt in inside:
            seen = found[attempt.address, attempt.model.key]
            seen.inside += not attempt.probe
            seen.last_deadline = max(seen.last_deadline, attempt.deadline)
            if since := attempt.waiting_since:
                seen.waiting_since = min(seen.waiting_since or since, since)
        return found
