"""All of this worker's requests inside Triton, and what they show about their models."""

import dataclasses
from collections import defaultdict
from time import monotonic

from gateway.admission.controller import Gates
from gateway.admission.priority_queue import Ticket
from gateway.config.settings import Settings
from gateway.routing.attempt import Flight
from gateway.routing.observations import Evidence
from gateway.routing.stream import StreamFlight
from gateway.runtime.background import cancel_all
from gateway.triton import failures
from gateway.triton.cluster import Fleet
from gateway.triton.transport import Job, Transport

_BACKSTOP_MARGIN = 600.0  # past the longest deadline that a caller can have


class Flights:
    def __init__(
        self, settings: Settings, fleet: Fleet, gates: Gates, transport: Transport
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._gates = gates
        self._transport = transport
        self._longest_deadline = settings.max_timeout_ms / 1000
        self._flights: set[Flight] = set()
        self._evidence: defaultdict[tuple[str, str], Evidence] = defaultdict(Evidence)
        fleet.on_change = self._follow_fleet
        fleet.in_use = lambda replica: any(f.replica is replica for f in self._flights)

    async def close(self) -> None:
        await cancel_all([flight.task for flight in self._flights])

    async def launch(self, job: Job, ticket: Ticket) -> Flight:
        """One attempt. Returns once its first response is there."""
        job.call.enter("queue")
        gate, permit = await self._gates.admit(job.call, job.model, ticket)
        job.call.enter("triton")
        job.last_replica = permit.lane.address
        replica = self._fleet.replicas.get(job.last_replica)
        if replica is None:
            gate.release(permit)
            raise failures.NotSent("the replica has left; retry")
        flight: Flight
        if job.model.decoupled:
            cancel = self._settings.for_model(job.model.name).cancel
            flight = StreamFlight(job, replica, gate, permit, cancel, self._longest_deadline)
        else:
            flight = Flight(job, replica, gate, permit)
        self._flights.add(flight)
        flight.task = flight.first.get_loop().create_task(self._fly(flight))
        try:
            await flight.first
        except BaseException:
            flight.abandon()
            raise
        return flight

    async def _fly(self, flight: Flight) -> None:
        evidence = self._evidence[flight.replica.address, flight.job.model.name]
        try:
            await flight.fly(self._transport, evidence)
        finally:
            self._flights.discard(flight)

    def _follow_fleet(self) -> None:
        self._gates.follow_fleet()
        too_long_ago = monotonic() - self._longest_deadline - _BACKSTOP_MARGIN
        for flight in self._flights:
            flight.end_if_sent_before(too_long_ago)
            # A frozen replica's calls go on holding their permits, but their callers need not wait.
            job, replica = flight.job, flight.replica
            movable = replica.frozen_since and job.may_run_twice and not flight.first.done()
            if movable and self._fleet.holders(job.model.name, job.version):
                flight.fail(failures.lost(f"{replica.address} has stopped answering"))

    def evidence(self) -> dict[tuple[str, str], Evidence]:
        """By replica and model."""
        for address, name in list(self._evidence):
            gate = self._gates.by_model.get(name)
            if gate is None or address not in gate.lanes:
                del self._evidence[address, name]
        found = {key: dataclasses.replace(past) for key, past in self._evidence.items()}
        for flight in self._flights:
            key = flight.replica.address, flight.job.model.name
            present = Evidence(flight.waiting_since, not flight.job.probe, flight.deadline)
            found[key] = present.merged(found.get(key, present))
        return found
