"""Callers that leave in one turn of the event loop, which is hard to arrange over HTTP."""

import asyncio
from types import SimpleNamespace
from unittest.mock import MagicMock

from gateway.admission.budget import ByteBudget
from gateway.config.settings import Settings
from gateway.context import RequestContext
from gateway.errors import InvalidRequest
from gateway.merging.merger import Merger
from gateway.merging.sender import Sender
from gateway.runtime.background import BackgroundTasks
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply, Request, Tensor

MODEL = Model("m", "1", {}, {}, max_batch=4)


class Router:
    """It fails a call with the row 4, serves the row 3, and keeps any other in its queue."""

    def __init__(self):
        self.half_is_queued = asyncio.Event()

    async def send(self, context, model, request):
        members = getattr(context, "members", [])
        rows = [member.request.inputs[0].data()[0] for member in members]
        if 4 in rows:
            raise InvalidRequest("cannot take 4")
        if rows != [3]:
            if rows:
                self.half_is_queued.set()
            await asyncio.Future()
        context.enter("triton")
        first = SimpleNamespace(result=lambda: Reply("1", request.inputs))
        return SimpleNamespace(granted_at=0.0, first=first)


def test_the_search_goes_on_when_a_whole_half_leaves_at_once():
    async def scenario():
        router, background = Router(), BackgroundTasks()
        sender = Sender(router, MagicMock(), MagicMock(), MagicMock())
        merger = Merger(SimpleNamespace(idle_instances=lambda _: 0), sender, background)

        def send(row):
            context = RequestContext(str(row), Settings(), ByteBudget())
            request = Request([Tensor("X", "UINT8", (1, 1), [bytes([row])])])
            return asyncio.create_task(merger.send(context, MODEL, request, "key"))

        _ahead, one, two, good, bad = map(send, range(5))
        await router.half_is_queued.wait()
        one.cancel()
        two.cancel()
        _, unanswered = await asyncio.wait([good, bad], timeout=5)
        assert not unanswered
        assert good.result().outputs[0].data() == bytes([3])
        assert isinstance(bad.exception(), InvalidRequest)

    asyncio.run(scenario())
