import asyncio

import pytest

from gateway.admission.job import Permit
from gateway.config.settings import Settings
from gateway.errors import DeadlineExceeded
from gateway.routing.attempt import own_attempt
from gateway.routing.call import Call
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request


async def test_a_call_is_not_sent_if_all_its_callers_expired_or_left_after_its_permit():
    model = Model("m", "1", {}, {})
    expired, patient = (own_attempt(Settings(), model, Request([]), time) for time in (0, 60))
    expired.answer, patient.answer = asyncio.Future(), asyncio.Future()
    call = Call(None, Permit(expired, [expired, patient], "a", 0, 1), None, None)
    assert call.callers() == [patient]
    patient.answer.cancel()
    with pytest.raises(DeadlineExceeded):
        call.about_to_send()
    assert not (expired.progress.sent or patient.progress.sent)
