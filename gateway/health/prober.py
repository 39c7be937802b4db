"""Sends probes through the same queues, channels and code as callers' requests."""

import asyncio
import contextlib
from time import monotonic

from gateway.admission.budget import ByteBudget
from gateway.admission.entry import Priority
from gateway.config.live import LiveSettings
from gateway.config.settings import Settings, variable_spelling
from gateway.context import RequestContext
from gateway.errors import GatewayError, InvalidRequest, ModelError
from gateway.health.samples import SuppliedProbe, generated_request, supplied_probes
from gateway.health.state import HUNG_AFTER_AT_MOST, HealthRules, ModelHealth, ProbeStatus
from gateway.health.tracker import ModelTracker
from gateway.routing.inflight import InflightAttempts
from gateway.routing.stream import StreamAttempt, new_attempt
from gateway.telemetry.metrics import Metrics
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply
from gateway.triton.failures import NeverAnswered, ProcessGone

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
        self._supplied: dict[str, SuppliedProbe] = {}
        self._loaded_for: Settings | None = None
        self.supplied("")  # reads the probe files now, so that a missing one fails start-up

    def supplied(self, name: str) -> SuppliedProbe | None:
        """This model's probe from the settings. Files are reread when the settings change."""
        if (settings := self._settings.current) is not self._loaded_for:
            self._supplied, self._loaded_for = supplied_probes(settings), settings
        return self._supplied.get(name) or self._supplied.get(variable_spelling(name))

    async def round(self, tracker: ModelTracker, force_shm: bool) -> None:
        """Sends one probe for each instance, or more after a crash. Stops at the first failure."""
        health, rules = tracker.health, tracker.rules
        began = monotonic()
        for _ in range(rules.probes_to_clear if health.process_gone else rules.probes_in_a_round):
            passes_before = health.consecutive_passes
            await self._probe(tracker.replica.address, tracker.model, health, rules, force_shm)
            worth_repeating = health.probe_status == ProbeStatus.ACCEPTED or health.process_gone
            if health.consecutive_passes <= passes_before or not worth_repeating:
                break
        health.probe_began, health.probe_ended, health.isolated_since = began, monotonic(), None

    async def _probe(
        self, address: str, model: Model, health: ModelHealth, rules: HealthRules, force_shm: bool
    ) -> None:
        supplied = self.supplied(model.name)
        began = monotonic()
        try:
            reply = await self._send(address, model, health, rules, force_shm)
            health.transport = "shm" if reply and reply.shared_memory else "grpc"
            if fault := supplied and supplied.fault(model, reply):
                raise ModelError(fault)
            health.probe_passed()
        except GatewayError as error:
            refused = isinstance(error, InvalidRequest | ModelError)
            if not refused or isinstance(error, ProcessGone | NeverAnswered):
                health.probe_unanswered(error.message)
                return
            health.probe_refused(error.message, rules)
        health.probe_took(monotonic() - began)
        self._metrics.probes(model.name).observe(monotonic() - began)

    async def _send(
        self, address: str, model: Model, health: ModelHealth, rules: HealthRules, force_shm: bool
    ) -> Reply | None:
        supplied = self.supplied(model.name)
        if supplied and supplied.settings.inputs:
            request = supplied.request(model)
        else:
            request = generated_request(model, self.repository)
            request.parameters |= supplied.settings.parameters if supplied else {}
        # A probe is not cancelled at its deadline. The deadline only delays a restart of Triton,
        # and is set only while we do not know how long a probe takes.
        unknown = health.latency is None and not rules.hung_after
        context = RequestContext("probe", self._settings.current, ByteBudget())
        context.timeout = HUNG_AFTER_AT_MOST if unknown else 0
        context.deadline, context.priority = context.arrived + context.timeout, Priority.URGENT
        attempt = new_attempt(context, model, request)
        attempt.replicas, attempt.cost, attempt.force_shm = frozenset([address]), 1, force_shm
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
