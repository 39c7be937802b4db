"""Sends every step of a sequence to the replica that holds its state. No step runs twice."""

from time import monotonic

from gateway.admission.controller import AdmissionController
from gateway.admission.entry import Priority
from gateway.context import RequestContext
from gateway.errors import InvalidRequest, ReplicaLost
from gateway.routing.attempt import Attempt
from gateway.routing.inflight import InflightAttempts
from gateway.routing.sequence_table import SequenceTable, ranked
from gateway.routing.stream import new_attempt
from gateway.runtime.state_dir import SharedStateDir
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request
from gateway.triton import failures
from gateway.triton.cluster import Cluster


class SequenceRouter:
    def __init__(
        self,
        cluster: Cluster,
        admission: AdmissionController,
        inflight: InflightAttempts,
        state_dir: SharedStateDir,
    ) -> None:
        self._cluster = cluster
        self._admission = admission
        self._inflight = inflight
        self._table = SequenceTable(state_dir.path("sequences"))

    async def send(self, context: RequestContext, model: Model, request: Request) -> Attempt:
        """Sends a step once the one before it has been answered."""
        if context.position:
            context.enter("queue")
            await context.position.first.wait()
        attempt = await self._send(context, model, request)
        context.leave_position()
        return attempt

    async def _send(self, context: RequestContext, model: Model, request: Request) -> Attempt:
        name, sequence = model.name, _sequence_id(model, request)
        starts = request.parameters.get("sequence_start") is True
        # A sequence stays on its replica even if another has a newer version of the model.
        held = {
            replica.address: model.as_version(replica.catalog.models[name][context.version].version)
            for replica in self._cluster.holders(name, context.version)
        }
        if starts:
            held = {address: held[address] for address in self._may_begin(context, model)}
        order = self._order(sequence, held, starts)
        if not order:
            raise self._admission.unavailable(model)
        last_seen = None if starts else self._table.find(name, sequence, held, monotonic())
        if last_seen is not None:
            # Any other replica could only have an older sequence with the same id.
            order = [last_seen] if last_seen else []
        holders = [r for r in self._cluster.replicas.values() if r.model(name, context.version)]
        may_be_lost = last_seen is not None or len(order) < len(holders)
        for address in order:
            attempt = new_attempt(context, held[address], request)
            attempt.replicas = frozenset([address])
            if not starts:
                attempt.priority, attempt.next_step, attempt.committed = Priority.URGENT, True, True
            try:
                await self._inflight.send(attempt)
            except failures.SequenceUnknown as error:  # it has not run, so the next may be asked
                if address == order[-1] and not may_be_lost:
                    raise failures.SequenceUnknown(
                        f"{error.message}; it never began, has ended or idled out, or its state "
                        "was lost with its replica: begin it with sequence_start"
                    ) from None
            except (failures.NotSent, failures.ModelGone):
                if not starts or address == order[-1]:
                    raise
            else:
                ended = request.parameters.get("sequence_end") is True
                expiry = 0 if ended else monotonic() + model.sequence_idle
                self._table.record(name, sequence, address, expiry)
                return attempt
        if last_seen is not None:  # a repeat of this step must fail too, until it is begun again
            self._table.record(name, sequence, "", monotonic() + model.sequence_idle)
        raise ReplicaLost(
            "the replica that held this sequence was lost, and its state with it; this step did "
            "not run: begin again with sequence_start"
        )

    def _may_begin(self, context: RequestContext, model: Model) -> list[str]:
        """The replicas with the newest version, and of those the ones with the same config."""
        version = (self._cluster.known(model.name, context.version) or model).version
        held = {
            r.address: found
            for r in self._cluster.live()
            if (found := r.model(model.name, version))
        }
        return [a for a, each in held.items() if each.signature == model.signature] or [*held]

    def _order(self, sequence: object, held: dict[str, Model], starts: bool) -> list[str]:
        """The replicas to try. A new sequence avoids those that are cold or ejected."""
        now, standby = monotonic(), {}
        for address, model in held.items():
            if capacity := self._admission.available(model).get(address):
                standby[address] = capacity.standby_at(now) if starts else 0
        return sorted(ranked(sequence, standby), key=standby.__getitem__)


def _sequence_id(model: Model, request: Request) -> object:
    sequence = request.parameters.get("sequence_id")
    if not sequence or isinstance(sequence, bool | float):
        raise InvalidRequest(
            f'model "{model.name}" keeps state, so it needs the parameter sequence_id: a string, '
            "or a whole number above 0"
        )
    return sequence
