"""One call to Triton, for the attempts that share a permit."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import cast

from gateway.admission.job import Permit
from gateway.errors import DeadlineExceeded, GatewayError, Overloaded, Unavailable
from gateway.routing import retry
from gateway.routing.attempt import Attempt
from gateway.routing.observations import Observations
from gateway.routing.plans import Plans
from gateway.runtime.executor import CpuExecutor
from gateway.telemetry.metrics import Metrics
from gateway.tensors import merged
from gateway.tensors.tensor import Reply, Request
from gateway.triton.failures import NeverAnswered, is_models_answer, lost
from gateway.triton.replica import Replica
from gateway.triton.transport import Transport

_OUTLASTS_UNLOAD = 1.0  # seconds that a call gets to end by itself


@dataclass(frozen=True, slots=True)
class CallServices:
    transport: Transport
    executor: CpuExecutor
    plans: Plans
    metrics: Metrics
    on_response: Callable[["Call"], None]  # the first of a stream
    on_release: Callable[["Call"], None]


class Call:
    """It keeps its permit and its shared memory until Triton answers, even if its callers leave."""

    task: asyncio.Task[None]
    _unloaded_at: float | None = None

    def __init__(
        self, services: CallServices, permit: Permit, replica: Replica, seen: Observations
    ) -> None:
        lead = self.lead = cast(Attempt, permit.lead)
        self.attempts = cast(list[Attempt], permit.jobs)
        self.permit, self.replica = permit, replica
        self.settings, self.model, self.version = lead.settings, lead.model, lead.version
        self.request, self.probe, self.force_shm = lead.request, lead.probe, lead.force_shm
        self.may_run_twice, self.deadline = lead.may_run_twice, lead.deadline
        self.waiting_since: float | None = permit.granted_at  # for a response from Triton
        self._services, self._seen = services, seen

    @property
    def explain_by(self) -> float:
        if len(self.attempts) > 1:
            return 0.0  # nobody gets the error of a merged call
        return math.inf if self.probe else self.attempts[0].deadline

    def callers(self) -> list[Attempt]:
        """Those that still want the answer."""
        now = -math.inf if self.probe else monotonic()
        return [each for each in self.attempts if now < each.deadline and not each.answer.done()]

    def release(self) -> None:
        if not self.permit.released_at:
            self.waiting_since = None
            self._services.on_release(self)

    def about_to_send(self) -> list[tuple[str, str]]:
        """Raises if nobody wants the answer any more. Returns the gRPC metadata to send."""
        if not self.callers():
            raise DeadlineExceeded("the deadline passed before the request could be sent")
        for attempt in self.attempts:
            attempt.progress.sent, attempt.progress.in_pieces = True, attempt.piece
        first, metadata = self.attempts[0], [*self.settings.triton_metadata.items()]
        if first.on_send:
            first.on_send(self.permit)
        if self.request.id != first.caller.request_id:
            metadata.append(("x-request-id", first.caller.request_id))
        if len(self.attempts) == 1:
            metadata += first.trace_headers
        return metadata

    async def run(self) -> None:
        try:
            await self._call()
        except asyncio.CancelledError:  # which is also how gRPC reports that its channel was closed
            self.fail(lost(f"the call to {self.permit.address} was cancelled"))
            raise
        except Exception as error:
            if isinstance(error, GatewayError):
                self._record_failure(error)
            self.fail(error)
        finally:
            self.release()

    async def _call(self) -> None:
        lead, transport = self.lead, self._services.transport
        if len(self.attempts) == 1 and not lead.filling:
            reply = await transport.infer(self.replica, self)
            self._note_answer(reply)
            self.release()
            return self._hand_out([reply])
        parts = [*[each.request for each in self.attempts], *lead.filling]
        self.deadline = max([each.deadline for each in self.attempts])
        rows, first = sum([part.rows for part in parts]), parts[0]
        inputs = merged.joined_inputs(parts, rows)
        self.request = Request(inputs, first.outputs, first.parameters, first.id, rows)
        reply = await transport.infer(self.replica, self)
        self._note_answer(None)
        self.release()  # so that the next call goes before these callers are answered
        if lead.filling and self.settings.for_model(self.model.name).merge is not True:
            raise retry.Unusable("nobody has said that more rows change nothing")
        executor, work = self._services.executor, merged.share_work(reply)
        try:
            return self._hand_out(await executor.run(work, merged.share, reply, parts, self.model))
        except merged.CannotShare as why:
            self._services.plans.stop_merging(self.model, str(why))
            raise retry.Unusable(str(why)) from None

    def _note_answer(self, reply: Reply | None) -> None:
        """`reply` is None unless it is one caller's."""
        now, permit, lead = monotonic(), self.permit, self.lead
        permit.answered_after = now - permit.granted_at
        if reply and permit.room and lead.forecast and not self.model.decoupled:
            lead.forecast.learn_first(reply)
        if permit.room and lead.claim and not lead.answer.done():
            lead.claim.hold(lead.claim.size, permit.room.reply)  # it is the request's from now on
            permit.free_room()
        if permit.released_at:
            return  # it is from a model that has since been unloaded
        self._seen.responded_at = now
        if not self.probe:
            self._seen.record_served(self.model, self.request, lead.timeout, now)
            self._seen.served += len(self.attempts) - 1

    def _hand_out(self, replies: Sequence[Reply | None]) -> None:
        if self.lead.merge_key is not None:
            self._services.metrics.merged_calls.observe(len(self.attempts), self.model.name)
        for attempt, reply in zip(self.attempts, replies, strict=False):  # filling has no attempt
            attempt.progress.answered = True
            if reply and reply.version:
                attempt.progress.version = reply.version
            if not attempt.answer.done():
                attempt.answer.set_result(reply)

    def _record_failure(self, error: GatewayError) -> None:
        if self._unloaded_at is not None or isinstance(error, retry.Unusable):
            return  # the first would be held against the model's successor
        if isinstance(error, Overloaded) and "timeout" in self.request.parameters:
            return  # its caller chose how soon Triton's queue would refuse it
        if not (self.probe or self.model.decoupled or self.model.steps) and is_models_answer(error):
            self._seen.responded_at = monotonic()  # most backends count no execution for it
        # A merged call's requests are sent again, and only then is it known who fails.
        self._seen.record_failure(error, monotonic(), self.probe or len(self.attempts) > 1)

    def fail(self, error: Exception) -> None:
        self.permit.free_room()
        if isinstance(error, GatewayError):  # its frames and this call would keep each other
            error.__traceback__ = error.__context__ = None
        errors = retry.for_each(error, len(self.attempts))
        for attempt, own in zip(self.attempts, errors, strict=True):
            if not attempt.answer.done():
                attempt.answer.set_exception(own)

    def abandon(self) -> None:
        """One of its callers wants no more responses. A large reply's has no others."""
        self.permit.free_room()

    def gives_up_on_a_frozen_replica(self, others: bool) -> bool:
        """It waits on, unless it can be run again on one of the `others`."""
        return others and self.may_run_twice

    def cancel_if_sent_before(self, limit: float) -> None:
        """Stands in for a gRPC deadline, which would cost 4% of a small request."""
        if self.permit.granted_at < limit:
            self.fail(NeverAnswered(f'model "{self.model.name}" never answered'))
            self.replica.cancel(self.task)

    def cancel_if_left_behind(self, now: float) -> None:
        """A hung model answers nothing even once it is unloaded. Its successor needs the permit."""
        if self._unloaded_at is None and self.model.key not in self.replica.catalog.by_key:
            self._unloaded_at = now
        if self._unloaded_at is None or now < self._unloaded_at + _OUTLASTS_UNLOAD:
            return
        if self.permit.answered_after is None and (self.probe or not self.callers()):
            self.fail(Unavailable(f'model "{self.model.name}" was unloaded; retry'))
            self.replica.cancel(self.task)
        elif self.permit.answered_after is None:
            self.release()  # its caller waits on, since it may only be slow
