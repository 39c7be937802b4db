"""Sends one model's merged calls. When one fails, finds whose request it was."""

import asyncio
from collections.abc import Callable
from time import monotonic

from gateway.context import RequestContext
from gateway.errors import GatewayError, InvalidRequest, ModelError, Overloaded
from gateway.merging.call import Member, MergedCall
from gateway.routing.router import Router
from gateway.routing.suspects import Suspects
from gateway.runtime.executor import CpuExecutor
from gateway.telemetry.metrics import Metrics
from gateway.tensors import merged
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply, Request
from gateway.triton import failures

_MAX_FILLED_BYTES = 4 * 2**20
_FILLED_FOR = 60.0  # seconds after a batch has failed with others inside
_LIKE_DEADLINES = 1.25  # a member with this many times the time of the earliest shares its refusal


class Sender:
    def __init__(
        self,
        router: Router,
        executor: CpuExecutor,
        metrics: Metrics,
        stop: Callable[[Model, str], None],
    ) -> None:
        """`stop` is told why the model cannot be merged after all."""
        self.suspects = Suspects(monotonic)
        self.calls: set[MergedCall] = set()
        self.call_seconds = 0.0  # of the last that succeeded
        self._router = router
        self._executor = executor
        self._metrics = metrics
        self._stop = stop
        self._one_suspect = asyncio.Lock()
        self._fill_until = 0.0

    async def send_alone(
        self, context: RequestContext, model: Model, request: Request
    ) -> Reply | None:
        """None if it failed where another call may have been to blame. It is then a suspect."""
        try:
            attempt = await self._router.send(context, model, request)
        except GatewayError as error:
            if not _may_be_bad_input(error):
                raise
            self._note(error)
            self._blame(context, request, error)
            if error.shared:
                return None
            raise
        self._succeeded(model, 1, attempt.granted_at)
        return attempt.first.result()

    async def send_suspect(self, member: Member, model: Model) -> None:
        if not self.suspects.delay_others:
            await self._send_suspect(member, model)
            return
        async with self._one_suspect:
            await asyncio.sleep(self.suspects.pause(member.context.deadline))
            await self._send_suspect(member, model)

    async def _send_suspect(self, member: Member, model: Model) -> None:
        began = monotonic()
        if error := await self._call([member], model, suspect=True):
            self.suspects.charge(monotonic() - began)
            self._blame(member.context, member.request, error)
            member.fail(error)
        else:
            self.suspects.remove(member.context.peer, member.request)

    async def send(self, members: list[Member], model: Model, on_reply: Callable[[], None]) -> None:
        """Gives every member its outcome. Calls `on_reply` once the first call has ended."""
        began = monotonic()
        if not (error := await self._call(members, model, on_reply)):
            return
        self._metrics.retries(model.name, "merged_call").inc(len(members))
        guilty: list[tuple[Member, GatewayError]] = []
        if len(members) > 1 or error.shared:
            await self._search(members, model, guilty, known_to_fail=True)
        else:
            guilty.append((members[0], error))
        self.suspects.charge(monotonic() - began)
        for member, error in guilty:
            self._blame(member.context, member.request, error)
            pause = self.suspects.pause(member.context.deadline)
            member.outcome.get_loop().call_later(pause, member.fail, error)

    async def _search(
        self,
        members: list[Member],
        model: Model,
        guilty: list[tuple[Member, GatewayError]],
        known_to_fail: bool,
    ) -> bool:
        """Serves the good members by halves. Returns whether there was a failure among these.

        An error is handed only to a member that was alone in its call, since it may quote inputs.
        """
        if len(members) == 1:
            if error := await self._call(members, model, suspect=True):
                guilty.append((members[0], error))
            return error is not None
        if not known_to_fail and not await self._call(members, model):
            return False
        half = len(members) // 2
        found = await self._search(members[:half], model, guilty, known_to_fail=False)
        await self._search(members[half:], model, guilty, known_to_fail=not found)
        return True

    async def _call(
        self,
        members: list[Member],
        model: Model,
        on_reply: Callable[[], None] = lambda: None,
        suspect: bool = False,
    ) -> GatewayError | None:
        """Returns an error that may be the fault of a member. Any other goes to all of them."""
        while members := [member for member in members if not member.outcome.done()]:
            call = MergedCall(members, self._filling(members[0].request, model) if suspect else ())
            self.calls.add(call)
            try:
                attempt = await self._router.send(call, model, call.request)
            except GatewayError as error:
                self._note(error)
                unproven = suspect and error.shared and not call.filled
                if unproven and self._filling(members[0].request, model):
                    continue
                if _may_be_bad_input(error) or isinstance(error, failures.RefusedByTriton):
                    return error
                for member in _concerned(call, error):
                    member.fail(error)
                continue
            except asyncio.CancelledError:
                if not (call.interruption and call.waiter) or call.waiter.uncancel():
                    raise
                continue  # its members have all left, but the task may have others to serve
            finally:
                call.waiter = None
                self.calls.remove(call)
                on_reply()
            if call.filled and call.settings.for_model(model.name).merge is not True:
                suspect = False  # it is innocent, but nobody has said that more rows change nothing
                continue
            self._succeeded(model, len(call.members), attempt.granted_at)
            await self._hand_out(call, model, attempt.first.result())
        return None

    async def _hand_out(self, call: MergedCall, model: Model, reply: Reply | None) -> None:
        replies: list[Reply | None] = [reply] * len(call.members)
        if reply and len(call.parts) > 1:
            work = merged.share_work(reply)
            try:
                replies[:] = await self._executor.run(work, merged.share, reply, call.parts, model)
            except merged.CannotShare as why:
                self._stop(model, str(why))
                replies = [None] * len(call.members)
        for member, each in zip(call.members, replies, strict=False):  # filling has no member
            member.context.answered = each is not None
            member.answer(each)

    def _filling(self, request: Request, model: Model) -> list[Request]:
        """Triton adds no other request to a full batch, so none can fail it or fail with it."""
        fits = request.size * model.max_batch <= _MAX_FILLED_BYTES * request.rows
        fills = fits and request.rows < model.max_batch and monotonic() < self._fill_until
        return merged.filling(request, model.max_batch) if fills else []

    def _note(self, error: GatewayError) -> None:
        if error.shared:
            self._fill_until = monotonic() + _FILLED_FOR

    def _succeeded(self, model: Model, requests: int, granted_at: float) -> None:
        self.call_seconds = monotonic() - granted_at
        self.suspects.served_others(self.call_seconds)
        self._metrics.merged_calls.pending[model.name].append(requests)

    def _blame(self, context: RequestContext, request: Request, error: GatewayError) -> None:
        if _may_be_bad_input(error):
            self.suspects.add(context.peer, request)


def _may_be_bad_input(error: GatewayError) -> bool:
    """Input that killed a process is not looked for, since the search would kill more."""
    others = failures.ProcessGone | failures.NeverAnswered | failures.RefusedByTriton
    return isinstance(error, ModelError | InvalidRequest) and not isinstance(error, others)


def _concerned(call: MergedCall, error: GatewayError) -> list[Member]:
    """A refusal for lack of time is about the earliest deadline. The other members go on."""
    if not (isinstance(error, Overloaded) and error.reason == "deadline"):
        return call.members
    latest = call.deadline + max(call.deadline - monotonic(), 0) * (_LIKE_DEADLINES - 1)
    return [member for member in call.members if member.context.deadline <= latest]
