"""Sends every step of a sequence to the replica that holds its state. No step runs twice.

The pipeline has chosen the version.
"""

import asyncio
import dataclasses
from time import monotonic

from gateway.admission.controller import AdmissionController
from gateway.admission.priority import Priority
from gateway.errors import InvalidRequest, ModelError
from gateway.routing.attempt import Attempt
from gateway.routing.call import Call
from gateway.routing.dispatcher import Dispatcher
from gateway.routing.sequence_table import ENDED, Seen, digest, open_sequences, ranked
from gateway.runtime.shared_numbers import SharedNumbers
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request
from gateway.triton import failures
from gateway.triton.mirror import MirroredCluster


class SequenceRouter:
    def __init__(
        self,
        cluster: MirroredCluster,
        admission: AdmissionController,
        dispatcher: Dispatcher,
        numbers: SharedNumbers,
    ) -> None:
        self._cluster = cluster
        self._admission = admission
        self._dispatcher = dispatcher
        self._table = open_sequences(numbers)

    async def send(self, step: Attempt) -> Call:
        """Sends a step once the one before it has been answered."""
        if step.position:
            step.progress.enter("queue")
            await step.position.first.wait()
        call = await self._send(step)
        if step.position:
            step.position.leave()
        return call

    async def _send(self, step: Attempt) -> Call:
        model, request = step.model, step.request
        sequence, now = _sequence_id(model, request), monotonic()
        starts = request.parameters.get("sequence_start") is True
        order = self._order(sequence, model, starts)
        if not order:
            raise self._admission.unavailable(model)
        last_seen = None if starts else self._table.find((model.key, sequence))
        if last_seen:
            # Any other replica could only have an older sequence with the same id.
            holders = self._cluster.holders(model.name, model.version)
            order = [r.address for r in holders if digest(r.address) == last_seen.place]
        holders = [r for r in self._cluster.replicas.values() if r.model(model.name, model.version)]
        may_be_lost = last_seen or len(order) < len(holders)

        def record(address: str, ended: bool = False) -> None:
            seen = Seen(digest(model.name), digest(address), monotonic() + model.sequence_idle)
            self._table.record((model.key, sequence), ENDED if ended else seen, now)

        ends = request.parameters.get("sequence_end") is True
        for address in order:
            attempt = dataclasses.replace(
                step, replicas=frozenset([address]), version=model.version
            )
            if not starts:
                attempt.priority, attempt.next_step, attempt.committed = Priority.URGENT, True, True
            try:
                call = await self._dispatcher.send(attempt)
            except failures.SequenceUnknown as error:  # it has not run, so the next may be asked
                if address == order[-1] and not may_be_lost:
                    raise failures.SequenceUnknown(
                        f"{error.message}; it never began, has ended or idled out, or its state "
                        "was lost with its replica: begin it with sequence_start"
                    ) from None
            except (failures.NotSent, failures.ModelGone):
                if not starts or address == order[-1]:
                    raise
            except (ModelError, InvalidRequest, asyncio.CancelledError) as error:
                # To Triton, a step that fails or whose caller has left is a step like any other.
                if attempt.address and not isinstance(error, failures.RefusedByTriton):
                    record(address, ends)
                raise
            else:
                record(address, ends)
                return call
        if last_seen:  # a repeat must not find an older sequence on another replica
            lost = Seen(0, last_seen.place if order else 0, monotonic() + model.sequence_idle)
            self._table.record((model.key, sequence), lost, now)
        raise failures.SequenceLost(
            "the state of this sequence was lost with its replica, or when its model was reloaded"
        )

    def _order(self, sequence: object, model: Model, starts: bool) -> list[str]:
        """The replicas to try. A new sequence avoids those that are cold, ejected or unlike."""
        now, available = monotonic(), self._admission.available(model)
        if not starts:
            return ranked(sequence, available)
        alike = [
            replica.address
            for replica in self._cluster.live()
            if (held := replica.model(model.name, model.version))
            and held.signature == model.signature
        ]
        order = ranked(sequence, available.keys() & alike if alike else available)
        return sorted(order, key=lambda address: available[address].standby_at(now))


def _sequence_id(model: Model, request: Request) -> object:
    sequence = request.parameters.get("sequence_id")
    if not sequence or isinstance(sequence, bool | float):
        raise InvalidRequest(
            f'model "{model.name}" keeps state, so it needs the parameter sequence_id: a string, '
            "or a whole number above 0"
        )
    return sequence
