"""Admit, pick a replica, send; and decide what may be tried again."""

import dataclasses
from collections import defaultdict
from time import monotonic

from gateway.admission.queue import Ticket
from gateway.background import cancel_all
from gateway.call import Priority
from gateway.dispatch import sequences
from gateway.dispatch.evidence import Evidence
from gateway.dispatch.flight import Flight
from gateway.dispatch.gates import Gates
from gateway.dispatch.retry import RetryBudget
from gateway.dispatch.stream import StreamFlight
from gateway.errors import InvalidRequest, ReplicaLost
from gateway.metrics import Metrics
from gateway.runtime import Runtime
from gateway.settings import Settings
from gateway.triton import failures
from gateway.triton.fleet import Fleet
from gateway.triton.transport import Job, Transport

_BACKSTOP_MARGIN = 600.0


class Dispatcher:
    """Each method returns a flight once its first response is there."""

    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        gates: Gates,
        transport: Transport,
        runtime: Runtime,
        metrics: Metrics,
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._gates = gates
        self._transport = transport
        self._metrics = metrics
        self._homes = sequences.Homes(runtime.path("sequences"))
        self._retries = RetryBudget()
        # Well past the longest deadline that a caller can have.
        self._backstop = settings.max_timeout_ms / 1000 + _BACKSTOP_MARGIN
        self._flights: set[Flight] = set()
        self._evidence: defaultdict[tuple[str, str], Evidence] = defaultdict(Evidence)
        fleet.on_change = self._follow_fleet
        fleet.in_use = lambda replica: any(f.replica is replica for f in self._flights)

    async def close(self) -> None:
        await cancel_all([flight.task for flight in self._flights])

    async def send(self, job: Job, committed: bool = False) -> Flight:
        model = job.model
        cost = job.request.rows if model.mixes_requests and not model.decoupled else 1
        ticket = Ticket(job.call.deadline, job.call.priority, cost, committed=committed)
        if job.version:
            ticket.replicas = self._holders(job)
        if model.sequence_slots:
            return await self._send_in_sequence(job, ticket)
        job.may_run_twice = (
            self._settings.for_model(model.name).retry
            and "sequence_id" not in job.request.parameters
        )
        self._retries.earn()
        retried = False
        while True:
            try:
                return await self.launch(job, ticket)
            except (failures.NotSent, failures.ModelGone):
                if not self._aim_elsewhere(job, ticket):
                    raise
            except (ReplicaLost, failures.Stopping):
                may_retry = job.may_run_twice and not retried and self._aim_elsewhere(job, ticket)
                if not (may_retry and self._retries.spend()):
                    raise
                self._metrics.retries(model.name, "replica_lost").inc()
                retried = True

    def _holders(self, job: Job) -> list[str]:
        return [replica.address for replica in self._fleet.holders(job.model.name, job.version)]

    def _aim_elsewhere(self, job: Job, ticket: Ticket) -> bool:
        untried = self._holders(job) if ticket.replicas is None else ticket.replicas
        ticket.replicas = [address for address in untried if address != job.last_replica]
        ticket.committed = True
        gate = self._gates.by_model.get(job.model.name)
        return gate is not None and gate.serves(ticket)

    async def _send_in_sequence(self, job: Job, ticket: Ticket) -> Flight:
        name, parameters = job.model.name, job.request.parameters
        sequence = parameters.get("sequence_id")
        if not sequence or isinstance(sequence, bool | float):
            raise InvalidRequest(
                f'model "{name}" keeps state, so it needs the parameter sequence_id: a string, or '
                "a whole number above 0"
            )
        starts = parameters.get("sequence_start") is True
        gate = self._gates.serving(name, ticket)
        up = self._holders(job)
        order = [a for a in sequences.ranked(sequence, up) if gate.lanes[a].healthy]
        home = None if starts else self._homes.find(name, sequence, up, monotonic())
        if home is not None:
            order = [home] if home else []  # any other could only have an older one of that id
        if not starts:
            ticket.priority, ticket.next_step, ticket.committed = Priority.URGENT, True, True
        # It may have lived on a replica that cannot be asked.
        lost = home is not None or len(order) < sum(
            replica.model(name, job.version) is not None
            for replica in self._fleet.replicas.values()
        )
        for address in order:
            ticket.replicas = [address]
            try:
                flight = await self.launch(job, ticket)
            except failures.SequenceUnknown as error:  # it did not run
                if address == order[-1] and not lost:
                    raise InvalidRequest(
                        f"{error.message}; it never began, has ended or idled out, or its state "
                        "was lost with its replica: begin it with sequence_start"
                    ) from None
            except (failures.NotSent, failures.ModelGone):
                if not starts or address == order[-1]:
                    raise
            else:
                ended = parameters.get("sequence_end") is True
                expiry = 0 if ended else monotonic() + job.model.sequence_idle
                self._homes.note(name, sequence, address, expiry)
                return flight
        if home is not None:  # until it is begun again, a retry of the step must fail as well
            self._homes.note(name, sequence, "", monotonic() + job.model.sequence_idle)
        raise ReplicaLost(
            "the replica that held this sequence was lost, and its state with it; this step did "
            "not run: begin again with sequence_start"
        )

    async def launch(self, job: Job, ticket: Ticket) -> Flight:
        """One attempt."""
        job.call.enter("queue")
        gate, permit = await self._gates.admit(job.call, job.model, ticket)
        job.call.enter("triton")
        job.last_replica = permit.lane.address
        replica = self._fleet.replicas.get(job.last_replica)
        if replica is None:
            gate.release(permit)
            raise failures.NotSent("the replica has left; retry")
        if job.model.decoupled:
            cancel = self._settings.for_model(job.model.name).cancel
            backstop = self._settings.max_timeout_ms / 1000
            flight: Flight = StreamFlight(job, replica, gate, permit, cancel, backstop)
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
        # A frozen replica's calls go on holding their permits, but their callers need not wait.
        for flight in self._flights:
            movable = flight.job.may_run_twice and not flight.first.done()
            if flight.replica.frozen_since and movable and self._holders(flight.job):
                flight.fail(failures.lost(f"{flight.replica.address} has stopped answering"))
            flight.end_if_sent_before(monotonic() - self._backstop)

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
