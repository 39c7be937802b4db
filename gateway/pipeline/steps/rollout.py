"""Counts a request that has ended for its rollout, and may have it shadowed."""

import random

from gateway.context import RequestContext
from gateway.errors import GatewayError, HungUp, InvalidRequest
from gateway.pipeline.downstream import Downstream
from gateway.pipeline.services import Services
from gateway.pipeline.shadow import Answered, offer_shadow
from gateway.rollouts.limits import sides
from gateway.rollouts.trial import Trial


def count_for_rollouts(
    services: Services, context: RequestContext, downstream: Downstream, error: GatewayError | None
) -> None:
    """A request that names a version has made its own choice, and counts for nobody."""
    target, progress, (name, version) = context.target, context.progress, context.target.asked
    answered: Answered | None = context.answered
    context.answered = None  # its tensors are in no budget any more
    for trial in () if version else services.trials.by_name.get(name, ()):
        is_new = trial.is_new(target.name, progress.version or target.found_version)
        if is_new is None:
            continue
        in_triton = progress.seconds.get("triton", 0.0)
        if error is None:
            trial.add_answer(is_new)
            if not trial.shadows:  # a stream's call may end after its request
                trial.side(is_new).add_time(progress.ran or in_triton, progress.cost or in_triton)
            elif answered:
                draw, captured = _as_captured(context)
                if draw < trial.rollout.shadow:
                    offer_shadow(services, trial, context, downstream, answered, captured)
        elif _counts(services, trial, context, error):
            trial.add_failure(is_new, error, in_triton)
            if is_new:
                services.trials.report_bad_news()


def _as_captured(context: RequestContext) -> tuple[float, bool]:
    """Its draw for a sample, and whether `requests --id` will find it.

    With one draw for both samples, as many shadows as can be are of captured requests.
    """
    draw = context.capture_draw
    return random.random() if draw is None else draw, context.is_captured


def _counts(services: Services, trial: Trial, context: RequestContext, error: GatewayError) -> bool:
    if isinstance(error, HungUp):
        return not context.progress.answered
    if not isinstance(error, InvalidRequest):
        return True
    if context.progress.sent or not trial.counts_refusals():
        return trial.counts_refusals()
    # The gateway has refused it. Unless the sides differ, it would have done so for either.
    loaded, settings = services.cluster.peek(sides(trial.rollout)), context.settings
    traits = [(model.signature, settings.for_model(model.name)) for model in loaded]
    return len(traits) == 2 and traits[0] != traits[1]
