"""All of this worker's requests inside Triton, and what they show about their models."""

import dataclasses
from collections import defaultdict
from time import monotonic

from gateway.admission.controller import AdmissionController
from gateway.admission.priority_queue import QueueEntry
from gateway.config.settings import Settings
from gateway.routing.attempt import Attempt
from gateway.routing.observations import Observations
from gateway.routing.stream import StreamAttempt
from gateway.runtime.background import cancel_all
from gateway.triton import failures
from gateway.triton.cluster import Cluster
from gateway.triton.transport import Job, Transport

_BACKSTOP_MARGIN = 600.0  # past the longest deadline that a caller can have


class InflightAttempts:
    def __init__(
        self,
        settings: Settings,
        cluster: Cluster,
        admission: AdmissionController,
        transport: Transport,
    ) -> None:
        self._settings = settings
        self._cluster = cluster
        self._admission = admission
        self._transport = transport
        self._longest_deadline = settings.max_timeout_ms / 1000
        self._inflight: set[Attempt] = set()
        self._observations: defaultdict[tuple[str, str], Observations] = defaultdict(Observations)
        cluster.on_change = self._follow_cluster
        cluster.in_use = lambda replica: any(f.replica is replica for f in self._inflight)

    async def close(self) -> None:
        await cancel_all([attempt.task for attempt in self._inflight])

    async def launch(self, job: Job, entry: QueueEntry) -> Attempt:
        """One attempt. Returns once its first response is there."""
        job.context.enter("queue")
        gate, permit = await self._admission.admit(job.context, job.model, entry)
        job.context.enter("triton")
        job.last_replica = permit.capacity.address
        replica = self._cluster.replicas.get(job.last_replica)
        if replica is None:
            gate.release(permit)
            raise failures.NotSent("the replica has left; retry")
        attempt: Attempt
        if job.model.decoupled:
            cancel = self._settings.for_model(job.model.name).cancel
            attempt = StreamAttempt(job, replica, gate, permit, cancel, self._longest_deadline)
        else:
            attempt = Attempt(job, replica, gate, permit)
        self._inflight.add(attempt)
        attempt.task = attempt.first.get_loop().create_task(self._fly(attempt))
        try:
            await attempt.first
        except BaseException:
            attempt.abandon()
            raise
        return attempt

    async def _fly(self, attempt: Attempt) -> None:
        observations = self._observations[attempt.replica.address, attempt.job.model.name]
        try:
            await attempt.fly(self._transport, observations)
        finally:
            self._inflight.discard(attempt)

    def _follow_cluster(self) -> None:
        self._admission.follow_cluster()
        too_long_ago = monotonic() - self._longest_deadline - _BACKSTOP_MARGIN
        for attempt in self._inflight:
            attempt.end_if_sent_before(too_long_ago)
            # A frozen replica's calls go on holding their permits, but their callers need not wait.
            job, replica = attempt.job, attempt.replica
            movable = replica.frozen_since and job.may_run_twice and not attempt.first.done()
            if movable and self._cluster.holders(job.model.name, job.version):
                attempt.fail(failures.lost(f"{replica.address} has stopped answering"))

    def observations(self) -> dict[tuple[str, str], Observations]:
        """By replica and model."""
        for address, name in list(self._observations):
            gate = self._admission.by_model.get(name)
            if gate is None or address not in gate.capacities:
                del self._observations[address, name]
        found = {key: dataclasses.replace(past) for key, past in self._observations.items()}
        for attempt in self._inflight:
            key = attempt.replica.address, attempt.job.model.name
            present = Observations(attempt.waiting_since, not attempt.job.probe, attempt.deadline)
            found[key] = present.merged(found.get(key, present))
        return found
