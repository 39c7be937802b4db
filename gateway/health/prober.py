"""A worker sends the coordinator's probes through the same queues and code as callers' requests."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable
from time import monotonic

from gateway.admission.job import Permit
from gateway.admission.priority import Priority
from gateway.config.live import LiveSettings
from gateway.config.settings import Probe
from gateway.errors import GatewayError, InvalidRequest, ModelError, ReplicaLost
from gateway.health.batch_group import LONGEST_PAUSE
from gateway.health.probes import SUPPLIED, Outcome, ProbeRequest, ProbeResult
from gateway.health.published import PROBE, RELEASE, RESERVE
from gateway.health.samples import generated_request
from gateway.health.supplied import SuppliedProbe, supplied_probes
from gateway.routing.attempt import own_attempt
from gateway.routing.dispatcher import Dispatcher
from gateway.routing.stream import StreamCall
from gateway.runtime.link import Link
from gateway.runtime.setup import SUPERVISOR
from gateway.telemetry.metrics import Metrics
from gateway.tensors import merged
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply, Request
from gateway.triton.failures import (
    ConfigMismatch,
    NeverAnswered,
    ProcessGone,
    RefusedByTriton,
    public_message,
)
from gateway.triton.mirror import MirroredCluster

# How long a probe reads a stream after its first response. Generated input may make it endless.
_STREAM_READ_FOR = 1.0
_MAX_FILLED_BYTES = 64 * 2**20
_LOOK_EVERY = 0.005


class Prober:
    def __init__(
        self,
        settings: LiveSettings,
        link: Link,
        cluster: MirroredCluster,
        dispatcher: Dispatcher,
        metrics: Metrics,
    ) -> None:
        self._settings = settings
        self._board = link.board
        self._cluster = cluster
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._supplied = supplied_probes(settings.current)  # so a missing file fails start-up
        self._reservations: dict[int, contextlib.ExitStack] = {}
        link.handlers.add(PROBE, self._probe)
        link.handlers.add(RESERVE, self._reserve)
        link.handlers.add(RELEASE, self._release)

    def _reserve(self, number: int, address: str, keys: list[str], drain: bool) -> Awaitable[bool]:
        """Gives false if callers' requests there outlast a pause. It holds at once."""
        stack = self._reservations[number] = contextlib.ExitStack()
        reserved = stack.enter_context(self._dispatcher.reservation(address, keys))
        # By then the probe is inside an execution, or the coordinator has gone.
        lasts = 2 * LONGEST_PAUSE + max((c.limit.model.batch_delay for c in reserved), default=0)
        stack.callback(asyncio.get_running_loop().call_later(lasts, self._release, number).cancel)

        async def drained() -> bool:
            give_up_at = monotonic() + LONGEST_PAUSE
            while drain and any(capacity.has_callers for capacity in reserved):
                if monotonic() > give_up_at:
                    return False
                await asyncio.sleep(_LOOK_EVERY)
            return True

        return drained()

    def _release(self, number: int) -> None:
        if stack := self._reservations.pop(number, None):
            stack.close()

    async def _probe(self, order: ProbeRequest) -> ProbeResult:
        if replica := self._cluster.replicas.get(order.address):
            await replica.connected()
        if not (replica and (model := replica.catalog.by_key.get(order.key))):
            return ProbeResult(Outcome.NOT_RUN, error="the model has been unloaded")
        return await self._run(order, model)

    def supplied(self, name: str) -> SuppliedProbe | None:
        """This model's probe from the settings. Its files are reread when those change."""
        if not isinstance(probe := self._settings.current.for_model(name).probe, Probe):
            self._supplied.pop(name, None)
        elif name not in self._supplied or self._supplied[name].settings is not probe:
            self._supplied[name] = SuppliedProbe(name, probe)
        return self._supplied.get(name)

    async def _run(self, order: ProbeRequest, model: Model) -> ProbeResult:
        # That of a supervised Triton has its warm-up files.
        repository, began = self._board.get(SUPERVISOR).repository, monotonic()
        supplied = self.supplied(model.name) if order.sample == SUPPLIED else None
        outcome, error, transport = Outcome.REJECTED, "", None
        permits: list[Permit] = []
        try:
            if supplied:
                request = supplied.request(model, repository)
            else:
                request = generated_request(model, order.sample, repository, order.random_integers)
            outcome = Outcome.REFUSED  # from here on, an error may be the model's own
            try:
                reply = await self._send(order, model, request, permits)
            except GatewayError as failure:
                if not failure.shared:
                    raise
                reply, supplied = (
                    await self._send_alone(order, model, request, failure, permits),
                    None,
                )
            transport = "shm" if reply and reply.shared_memory else "grpc"
            outcome = Outcome.WRONG_OUTPUT
            if supplied and order.checks_output:
                error = supplied.fault(model, reply) or ""
            outcome = outcome if error else Outcome.PASSED
        except (ProcessGone, NeverAnswered, ReplicaLost) as lost:
            outcome = Outcome.CRASHED if isinstance(lost, ProcessGone) else Outcome.LOST
            return ProbeResult(outcome, error=lost.message)
        except (InvalidRequest, ModelError) as refusal:
            outcome = Outcome.REJECTED if isinstance(refusal, RefusedByTriton) else outcome
            outcome, error = Outcome.SHARED if refusal.shared else outcome, refusal.message
            if isinstance(refusal, ConfigMismatch):  # an idle model's config is seldom read
                self._cluster.used.add(model.name)
        except GatewayError as other:
            return ProbeResult(Outcome.NOT_RUN, error=other.message)
        # The time that it took to confirm an error is not the model's.
        ended = (permits and permits[0].released_at) or monotonic()
        self._metrics.probes.observe(seconds := ended - began, model.name)
        return ProbeResult(outcome, seconds, error, transport)

    async def _send_alone(
        self,
        order: ProbeRequest,
        model: Model,
        request: Request,
        failure: GatewayError,
        permits: list[Permit],
    ) -> Reply | None:
        """Repeats the probe's rows until they fill a batch, which no other request can then join.

        Raises the shared `failure` if that can prove nothing. The outputs are not the probe's own.
        """
        whole_rows = all(spec.batched and not spec.padded for spec in model.inputs.values())
        simple = whole_rows and not (model.steps or model.decoupled or model.sequence_slots)
        small = request.size * model.max_batch <= _MAX_FILLED_BYTES * request.rows
        if not (order.may_fill_batch and simple and small and request.inputs):
            raise failure
        parts = [request, *merged.filling(request, model.max_batch)]
        rows = sum(part.rows for part in parts)
        full = dataclasses.replace(request, inputs=merged.joined_inputs(parts, rows), rows=rows)
        try:
            return await self._send(order, model, full, permits)
        except (InvalidRequest, ModelError) as own:
            # With another error, the model may only be refusing so many rows.
            same = own.message.endswith(public_message(failure.detail))
            raise (own if same or isinstance(own, ProcessGone) else failure) from None

    async def _send(
        self, order: ProbeRequest, model: Model, request: Request, permits: list[Permit]
    ) -> Reply | None:
        settings = self._settings.current
        attempt = own_attempt(settings, model, request, order.timeout, on_send=permits.append)
        attempt.priority, attempt.replicas = Priority.URGENT, frozenset([order.address])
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
