"""Gathers the requests for one version of a model while all its instances are busy.

Nothing waits for a call to fill. A request goes at once if an instance is idle, or if no request
like it is on its way. Otherwise it could only wait in some queue, so it waits here instead, and
leaves with the others when an instance becomes idle, or when they fill a batch.
"""

import asyncio
import contextlib
import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from time import monotonic

from gateway.admission import refusals
from gateway.admission.budget import SMALL
from gateway.admission.controller import AdmissionController
from gateway.admission.occupancy import Occupancy
from gateway.admission.replies import ReplyForecast
from gateway.context import RequestContext
from gateway.merging.call import Member
from gateway.merging.rules import MAX_CALL_BYTES
from gateway.merging.sender import Sender
from gateway.runtime.background import BackgroundTasks
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply, Request

# The calls ahead may be stuck, or far back in the model's queue. So gathering ends after this share
# of a member's time, and after a second or the length of one call.
_SHARE_OF_TIME, _LONGEST_WAIT = 0.25, 1.0


@dataclass(eq=False, slots=True)
class _Group:
    """The requests that have one key. It exists while any of them waits or is on its way."""

    key: Hashable
    model: Model
    calls: int = 0
    batching_until: float = 0.0  # Triton may be holding our last call back, for more rows
    members: list[Member] = field(default_factory=list)
    rows: int = 0
    size: int = 0
    earliest_deadline: float = 0.0
    timer: asyncio.TimerHandle | None = None


class Merger:
    def __init__(
        self, admission: AdmissionController, sender: Sender, background: BackgroundTasks
    ) -> None:
        self._admission = admission
        self._sender = sender
        self._background = background
        self._groups: dict[Hashable, _Group] = {}
        self._first_replies: dict[ReplyForecast, asyncio.Event] = {}  # while their size is unknown
        self._starting = 0  # calls that have yet to ask for their permit
        self._members, self._suspects = Occupancy(), Occupancy()

    async def send(
        self, context: RequestContext, model: Model, request: Request, key: Hashable
    ) -> Reply | None:
        """None if the request is to be sent in the ordinary way after all."""
        suspects, forecast = self._sender.suspects, context.forecast
        if forecast and forecast.needs_room:
            if forecast in self._first_replies and not self._admission.idle_instances(model):
                await self._wait_for_first_reply(context, forecast)
            if forecast.needs_room:
                return await self._send_large(context, model, request, forecast)
        if suspects.marks and suspects.include(context.peer, request):
            return await self._send_suspect(context, model, request)
        if context.settings.tenants and self._needs_own_turn(context, model):
            key = key, context.tenant.name
        group = self._groups.get(key)
        if group is None or (not group.members and self._has_idle_instance(group)):
            group = group or self._groups.setdefault(key, _Group(key, model))
            self._call_began(group)
            try:
                reply = await self._sender.send_alone(context, model, request)
            finally:
                self._call_ended(group)
            return reply or await self._send_suspect(context, model, request)

        _refuse_if_full(context, self._members)
        context.enter("queue")
        member = Member(context, request, asyncio.get_running_loop().create_future())
        self._add(group, member, model)
        self._members.add(context.tenant.name)
        try:
            return await member.outcome
        except asyncio.CancelledError:
            if member.call:
                member.call.leave_queue_if_abandoned(context.interruption)
            raise
        finally:
            self._members.remove(context.tenant.name)
            member.call = None  # or a cycle would keep the tensors until the next collection

    def _needs_own_turn(self, context: RequestContext, model: Model) -> bool:
        """Tenants share calls, until calls must queue. A busy tenant's then wait for its turn."""
        queue = self._admission.queues.get(model.key)
        return bool(queue and queue.waiting) and context.tenant.name in self._members.by_tenant

    async def _send_large(
        self, context: RequestContext, model: Model, request: Request, forecast: ReplyForecast
    ) -> Reply | None:
        """A reply that may be large needs its own room in the budget, so its request goes alone."""
        is_first = forecast.size == math.inf and forecast not in self._first_replies
        if is_first:
            self._first_replies[forecast] = asyncio.Event()
        try:
            reply = await self._sender.send_alone(context, model, request)
        finally:
            if is_first:
                self._first_replies.pop(forecast).set()
        if reply or SMALL < forecast.size < math.inf:
            return reply  # a suspect's rows may be repeated, and so would its large reply
        return await self._send_suspect(context, model, request)

    async def _wait_for_first_reply(self, context: RequestContext, forecast: ReplyForecast) -> None:
        """It shows whether the requests behind it can be merged."""
        _refuse_if_full(context, self._members)
        context.enter("queue")
        self._members.add(context.tenant.name)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_time_to_gather(context)):
                    await self._first_replies[forecast].wait()
        finally:
            self._members.remove(context.tenant.name)

    async def _send_suspect(
        self, context: RequestContext, model: Model, request: Request
    ) -> Reply | None:
        _refuse_if_full(context, self._suspects)
        context.enter("queue")
        member = Member(context, request, asyncio.get_running_loop().create_future())
        self._suspects.add(context.tenant.name)
        try:
            await self._sender.send_suspect(member, model)
        finally:
            self._suspects.remove(context.tenant.name)
            member.call = None
            member.outcome.cancel()  # only if it has none yet
        return member.outcome.result()

    def extra_requests(self) -> tuple[int, int]:
        """How many more requests than calls are waiting, and how many more are inside Triton."""
        calls = self._sender.calls
        inside = sum([len(call.members) - 1 for call in calls if call.in_triton])
        return max(self._members.total + self._suspects.total - inside - len(calls), 0), inside

    def _add(self, group: _Group, member: Member, model: Model) -> None:
        request, deadline = member.request, member.context.deadline
        if group.members and (
            group.rows + request.rows > model.max_batch
            or group.size + request.size > MAX_CALL_BYTES
        ):
            self._flush(group)
        group.members.append(member)
        group.rows += request.rows
        group.size += request.size
        group.model = model
        if group.rows >= model.max_batch:
            self._flush(group)
        elif not group.timer or deadline < group.earliest_deadline:
            group.earliest_deadline = deadline
            self._set_timer(group, member.context)

    def _set_timer(self, group: _Group, context: RequestContext) -> None:
        loop = asyncio.get_running_loop()
        wait = min(_time_to_gather(context), max(_LONGEST_WAIT, self._sender.call_seconds))
        if monotonic() < group.batching_until:
            wait = 0  # it takes along only what arrives in this turn of the event loop
        if group.timer:
            wait = min(wait, group.timer.when() - loop.time())
            group.timer.cancel()
        group.timer = loop.call_later(max(wait, 0), self._flush, group)

    def _has_idle_instance(self, group: _Group) -> bool:
        return self._admission.idle_instances(group.model) > self._starting

    def _flush(self, group: _Group) -> None:
        members, group.members, group.rows, group.size = group.members, [], 0, 0
        if group.timer:
            group.timer.cancel()
            group.timer = None
        self._call_began(group)
        self._starting += 1
        self._background.start(self._run(group, members))

    async def _run(self, group: _Group, members: list[Member]) -> None:
        self._starting -= 1
        ended = functools.cache(lambda: self._call_ended(group))  # only its first call counts
        try:
            await self._sender.send(members, group.model, ended)
        except Exception as bug:
            for member in members:
                member.fail(bug)
        finally:
            ended()

    def _call_began(self, group: _Group) -> None:
        group.calls += 1
        if (delay := group.model.batch_delay) and (now := monotonic()) >= group.batching_until:
            group.batching_until = now + delay

    def _call_ended(self, group: _Group) -> None:
        group.calls -= 1
        if group.members and (not group.calls or self._has_idle_instance(group)):
            self._flush(group)
        elif not group.calls:
            del self._groups[group.key]


def _time_to_gather(context: RequestContext) -> float:
    settings, left = context.settings, context.deadline - monotonic()
    allowed_ms = settings.for_model(context.model_name).max_queue_ms or settings.max_queue_ms
    return _SHARE_OF_TIME * (min(left, allowed_ms / 1000) if allowed_ms else left)


def _refuse_if_full(context: RequestContext, waiting: Occupancy) -> None:
    limit = context.settings.limits.max_queued_requests
    if waiting.total >= limit and waiting.is_full_for(context.tenant.name, context.priority, limit):
        raise refusals.queue_full(context.model_name, waiting.total)
