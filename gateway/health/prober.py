"""Sends probes through the same queues, channels and code as callers' requests."""

import asyncio
import contextlib
import dataclasses
from time import monotonic

from gateway.admission.job import Permit
from gateway.admission.priority import Priority
from gateway.config.live import LiveSettings
from gateway.config.settings import Probe
from gateway.errors import GatewayError, InvalidRequest, ModelError, ReplicaLost
from gateway.health.probes import SUPPLIED, Outcome, ProbeResult
from gateway.health.samples import generated_request
from gateway.health.state import HUNG_AFTER_AT_MOST
from gateway.health.supplied import SuppliedProbe, supplied_probes
from gateway.health.tracker import ProbeOrder
from gateway.routing.attempt import own_attempt
from gateway.routing.dispatcher import Dispatcher
from gateway.routing.stream import StreamCall
from gateway.telemetry.metrics import Metrics
from gateway.tensors import merged
from gateway.tensors.tensor import Reply, Request
from gateway.triton.failures import (
    ConfigMismatch,
    NeverAnswered,
    ProcessGone,
    RefusedByTriton,
    public_message,
)

# How long a probe reads a stream after its first response. Generated input may make it endless.
_STREAM_READ_FOR = 1.0
_MAX_FILLED_BYTES = 64 * 2**20


class Prober:
    def __init__(self, settings: LiveSettings, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self.repository: str | None = None  # of a supervised Triton, for its warm-up files
        self._settings = settings
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._supplied = supplied_probes(settings.current)  # so a missing file fails start-up

    def supplied(self, name: str) -> SuppliedProbe | None:
        """This model's probe from the settings. Its files are reread when those change."""
        if not isinstance(probe := self._settings.current.for_model(name).probe, Probe):
            self._supplied.pop(name, None)
        elif name not in self._supplied or self._supplied[name].settings is not probe:
            self._supplied[name] = SuppliedProbe(name, probe)
        return self._supplied.get(name)

    async def run(self, order: ProbeOrder) -> ProbeResult:
        model, began = order.tracker.model, monotonic()
        supplied = self.supplied(model.name) if order.sample == SUPPLIED else None
        outcome, error, transport = Outcome.REJECTED, "", None
        permits: list[Permit] = []
        try:
            if supplied:
                request = supplied.request(model, self.repository)
            else:
                request = generated_request(
                    model, order.sample, self.repository, order.random_integers
                )
            outcome = Outcome.REFUSED  # from here on, an error may be the model's own
            try:
                reply = await self._send(order, request, permits)
            except GatewayError as failure:
                if not failure.shared:
                    raise
                reply, supplied = await self._send_alone(order, request, failure, permits), None
            transport = "shm" if reply and reply.shared_memory else "grpc"
            outcome = Outcome.WRONG_OUTPUT
            if supplied and order.tracker.rules.supplied:
                error = supplied.fault(model, reply) or ""
            outcome = outcome if error else Outcome.PASSED
        except (ProcessGone, NeverAnswered, ReplicaLost) as lost:
            outcome = Outcome.CRASHED if isinstance(lost, ProcessGone) else Outcome.LOST
            return ProbeResult(outcome, error=lost.message)
        except (InvalidRequest, ModelError) as refusal:
            outcome = Outcome.REJECTED if isinstance(refusal, RefusedByTriton) else outcome
            outcome, error = Outcome.SHARED if refusal.shared else outcome, refusal.message
            if isinstance(refusal, ConfigMismatch):  # an idle model's config is seldom read
                order.tracker.replica.catalog.used.add(model.name)
        except GatewayError as other:
            return ProbeResult(Outcome.NOT_RUN, error=other.message)
        # The time that it took to confirm an error is not the model's.
        ended = (permits and permits[0].released_at) or monotonic()
        self._metrics.probes(model.name).observe(seconds := ended - began)
        return ProbeResult(outcome, seconds, error, transport)

    async def _send_alone(
        self, order: ProbeOrder, request: Request, failure: GatewayError, permits: list[Permit]
    ) -> Reply | None:
        """Repeats the probe's rows until they fill a batch, which no other request can then join.

        Raises the shared `failure` if that can prove nothing. The outputs are not the probe's own.
        """
        model, probes = order.tracker.model, order.tracker.health.probes
        whole_rows = all(spec.batched and not spec.padded for spec in model.inputs.values())
        simple = whole_rows and not (model.steps or model.decoupled or model.sequence_slots)
        small = request.size * model.max_batch <= _MAX_FILLED_BYTES * request.rows
        wrong_output = probes.failures and not probes.raises
        if wrong_output or not (simple and small and request.inputs):
            raise failure
        parts = [request, *merged.filling(request, model.max_batch)]
        rows = sum(part.rows for part in parts)
        full = dataclasses.replace(request, inputs=merged.joined_inputs(parts, rows), rows=rows)
        try:
            return await self._send(order, full, permits)
        except (InvalidRequest, ModelError) as own:
            # With another error, the model may only be refusing so many rows.
            same = own.message.endswith(public_message(failure.detail))
            raise (own if same or isinstance(own, ProcessGone) else failure) from None

    async def _send(
        self, order: ProbeOrder, request: Request, permits: list[Permit]
    ) -> Reply | None:
        tracker, model = order.tracker, order.tracker.model
        # A probe is not cancelled at its deadline. The deadline only delays a restart of Triton,
        # and is set only while we do not know how long a probe takes.
        unknown = tracker.health.probes.latency is None and not tracker.rules.hung_after
        settings, timeout = self._settings.current, HUNG_AFTER_AT_MOST if unknown else 0
        attempt = own_attempt(settings, model, request, timeout, on_send=permits.append)
        attempt.priority, attempt.replicas = Priority.URGENT, frozenset([tracker.replica.address])
        attempt.committed, attempt.probe, attempt.force_shm = True, True, order.force_shm
        call = await self._dispatcher.send(attempt)
        try:
            if isinstance(call, StreamCall):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_STREAM_READ_FOR):
                        while await call.next():
                            pass
        finally:
            call.abandon()
        if not settings.for_model(model.name).cancel:
            await asyncio.wait([call.task])
        return attempt.answer.result()
