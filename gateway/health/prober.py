"""Sends probes through the same queues, channels and code as callers' requests."""

import asyncio
import contextlib
from time import monotonic

from gateway.admission.budget import ByteBudget
from gateway.admission.entry import Priority
from gateway.config.live import LiveSettings
from gateway.config.settings import Probe
from gateway.context import RequestContext
from gateway.errors import GatewayError, InvalidRequest, ModelError, ReplicaLost
from gateway.health.probes import SUPPLIED, Outcome, ProbeResult
from gateway.health.samples import generated_request
from gateway.health.state import HUNG_AFTER_AT_MOST
from gateway.health.supplied import SuppliedProbe, supplied_probes
from gateway.health.tracker import ProbeOrder
from gateway.routing.inflight import InflightAttempts
from gateway.routing.stream import StreamAttempt, new_attempt
from gateway.telemetry.metrics import Metrics
from gateway.tensors.tensor import Reply, Request
from gateway.triton.failures import ConfigMismatch, NeverAnswered, ProcessGone, RefusedByTriton

# How long a probe reads a stream after its first response. Generated input may make it endless.
_STREAM_READ_FOR = 1.0


class Prober:
    def __init__(
        self, settings: LiveSettings, inflight: InflightAttempts, metrics: Metrics
    ) -> None:
        self.repository: str | None = None  # of a supervised Triton, for its warm-up files
        self._settings = settings
        self._inflight = inflight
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
        try:
            if supplied:
                request = supplied.request(model, self.repository)
            else:
                request = generated_request(
                    model, order.sample, self.repository, order.random_integers
                )
            outcome = Outcome.REFUSED  # from here on, an error may be the model's own
            reply = await self._send(order, request)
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
            error = refusal.message
            if isinstance(refusal, ConfigMismatch):  # an idle model's config is seldom read
                order.tracker.replica.catalog.used.add(model.name)
        except GatewayError as other:
            return ProbeResult(Outcome.NOT_RUN, error=other.message)
        self._metrics.probes(model.name).observe(seconds := monotonic() - began)
        return ProbeResult(outcome, seconds, error, transport)

    async def _send(self, order: ProbeOrder, request: Request) -> Reply | None:
        tracker, model = order.tracker, order.tracker.model
        # A probe is not cancelled at its deadline. The deadline only delays a restart of Triton,
        # and is set only while we do not know how long a probe takes.
        unknown = tracker.health.probes.latency is None and not tracker.rules.hung_after
        context = RequestContext("probe", self._settings.current, ByteBudget())
        context.timeout = HUNG_AFTER_AT_MOST if unknown else 0
        context.deadline, context.priority = context.arrived + context.timeout, Priority.URGENT
        context.version = model.version
        attempt = new_attempt(context, model, request)
        attempt.replicas = frozenset([tracker.replica.address])
        attempt.cost, attempt.force_shm = 0, order.force_shm
        attempt.committed = attempt.probe = True
        await self._inflight.send(attempt)
        try:
            if isinstance(attempt, StreamAttempt):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_STREAM_READ_FOR):
                        while await attempt.next():
                            pass
        finally:
            attempt.abandon()
        if not context.settings.for_model(model.name).cancel:
            await asyncio.wait([attempt.task])
        return attempt.first.result()
