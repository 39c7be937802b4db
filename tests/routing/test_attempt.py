import pytest

from gateway.admission.budget import ByteBudget
from gateway.config.settings import Settings
from gateway.context import RequestContext
from gateway.errors import DeadlineExceeded
from gateway.routing.attempt import Attempt
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request


async def test_a_request_that_expires_after_it_got_its_permit_is_not_sent():
    context = RequestContext("r1", Settings(), ByteBudget())
    attempt = Attempt(context, Model("m", "1", {}, {}), Request([], {}, id="r1"))
    context.deadline = context.arrived
    with pytest.raises(DeadlineExceeded):
        attempt.about_to_send()
    assert not context.sent
