"""What the router is told of a request. No I/O."""

import pytest

from gateway.admission.budget import ByteBudget
from gateway.config.settings import Settings
from gateway.context import RequestContext
from gateway.context.caller import Caller
from gateway.pipeline.steps.send import new_attempt
from gateway.routing.plans import Plans
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request


class Services:
    plans = Plans(notes=())


@pytest.mark.parametrize(
    ("parameters", "may_run_twice"), [({"add": 1}, True), ({"sequence_id": 7}, False)]
)
async def test_a_step_never_runs_twice_though_its_models_config_shows_no_state(
    parameters, may_run_twice
):
    """Such a model may pass the step on to one that keeps state."""
    context = RequestContext(Caller("id"), Settings(), ByteBudget())
    model, request = Model("m", "1", {}, {}), Request([], parameters=parameters)
    assert new_attempt(Services, context, model, request).may_run_twice is may_run_twice
