"""Checks what an error's text claims, since a model may have copied that text from a caller.

Each check asks something that no caller controls: the config, Triton's counters, or another call.
A claim that fails it is the model's own error.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from gateway.errors import (
    SHARED_BATCH,
    GatewayError,
    InvalidRequest,
    ModelError,
    Overloaded,
    ReplicaLost,
)
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request
from gateway.triton import failures, messages
from gateway.triton.catalog import Counters
from gateway.triton.channels import Channel
from gateway.triton.replica import Replica, refresh

_COUNTED_WITHIN = 0.05  # Triton counts a request just after it has answered it
_POLL_TIMEOUT = 1.0
_TIME_TO_ASK = 0.3  # a caller with less left gets its error at once
_NOTICES_DEATH_AFTER = 0.9  # the Python backend waits a second for a process before it looks


@dataclass(eq=False)
class Said(Exception):
    """Triton's error for one call, as it came."""

    status: Any  # None inside a stream
    text: str
    model: Model
    version: str
    request: Request
    channel: Channel
    connected: bool  # the connection has held since the call was sent
    sent_at: float
    counters: Mapping[str, Counters]  # from before then

    def claim(self) -> GatewayError:
        return failures.classify(self.status, self.text, self.model, self.request, self.connected)


async def confirmed(
    said: Said, replica: Replica, deadline: float, ended: Callable[[], None]
) -> GatewayError:
    """The error to raise. Calls `ended` before it waits for statistics, to free the permit."""
    claim, model = said.claim(), said.model
    if isinstance(claim, failures.ProcessGone):
        if await _process_is_gone(said, replica, ended):
            return claim
    elif isinstance(claim, Overloaded):
        if model.queue_refuses:
            return claim
    elif isinstance(claim, failures.SequenceUnknown):
        return claim  # its whole text is known
    elif isinstance(claim, ModelError) or type(claim) is InvalidRequest:
        pass
    elif isinstance(claim, failures.RefusedByTriton):
        return claim if await _ran_alone(said, replica, deadline, ended) else _withheld(claim, said)
    elif await _replica_agrees(claim, said, replica):
        replica.recheck()
        return claim

    error = failures.model_error(said.status, said.text, model.name)
    if not await _ran_alone(said, replica, deadline, ended):
        return _withheld(error, said)
    return failures.bad_input(said.text, said.request) or error


async def _replica_agrees(claim: GatewayError, said: Said, replica: Replica) -> bool:
    """For claims that the request did not reach the model, or that its answer was lost."""
    if isinstance(claim, failures.ModelGone):
        return not await replica.has_model(said.model.name, said.version)
    if messages.RESTRICTED.match(said.text):
        if await replica.accepts_inference():  # the model has called another Triton
            return False
        replica.mark_down(claim.message)
        return True
    lost = isinstance(claim, ReplicaLost) and not said.connected
    return lost or not await replica.is_live(said.channel)


async def _process_is_gone(said: Said, replica: Replica, ended: Callable[[], None]) -> bool:
    """A lost process fails a request without running it. No input can make a model do that."""
    if monotonic() - said.sent_at < _NOTICES_DEATH_AFTER:
        return False
    keys = said.model.steps or [said.model.key]
    return any(
        change.failure_ns >= _NOTICES_DEATH_AFTER * 1e9 and change.failures > change.failed_rows
        for each, change in await _counted_since(said, replica, keys, ended) or []
    )


async def _ran_alone(
    said: Said, replica: Replica, deadline: float, ended: Callable[[], None]
) -> bool:
    """Whether the text can hold nobody else's data. An error goes to all of its batch."""
    model, called = said.model, _may_have_called(said, replica)
    mixes = model.mixes_requests and bool(said.request.rows < model.max_batch or model.steps)
    if not (mixes or called):
        return True
    if deadline - monotonic() < _TIME_TO_ASK or model.hidden_steps:
        return False
    changes = await _counted_since(said, replica, [*(model.steps or [model.key]), *called], ended)
    if changes is None:
        return False
    raised = messages.is_exception_in(said.text, model.names)
    for each, change in changes:
        if each.key in called:
            if change.failures > 1:
                return False
        elif mixes and each.mixes_requests:
            one_in_each_batch = change.finished <= change.executions
            only_failure = change.failures <= 1 and (raised or not each.python)
            if not (one_in_each_batch or only_failure):
                return False
    # What Triton refuses is never counted. Nor yet is a batch whose Python code answered early.
    refused = said.status is not None and said.status.name != "INTERNAL"
    refused = refused and not (model.python or model.decoupled)
    refused = refused or isinstance(said.claim(), failures.RefusedByTriton)
    counted = any(change.finished for each, change in changes if each.key not in called)
    return refused or counted or not mixes


def _may_have_called(said: Said, replica: Replica) -> list[str]:
    """The batching models whose error a Python model may be passing on. No config names them."""
    if not said.model.python:
        return []
    named = messages.models_that_raised(said.text)
    return [
        key
        for key, each in replica.catalog.by_key.items()
        if each.mixes_requests and not each.steps and each.name not in said.model.names
        if each.name in named or not each.python
    ]


async def _counted_since(
    said: Said, replica: Replica, keys: Sequence[str], ended: Callable[[], None]
) -> list[tuple[Model, Counters]] | None:
    """None if Triton does not tell in time."""
    ended()
    await asyncio.sleep(_COUNTED_WITHIN)
    asked_at, catalog = monotonic(), replica.catalog
    await refresh([replica], _POLL_TIMEOUT)
    known = all(key in catalog.by_key and key in catalog.counters for key in keys)
    if not (known and replica.up and catalog.counted_at >= asked_at):
        return None
    return [
        (catalog.by_key[key], catalog.counters[key].since(said.counters.get(key, Counters())))
        for key in keys
        if not catalog.by_key[key].steps
    ]


def _withheld(error: GatewayError, said: Said) -> GatewayError:
    error.message = (
        f'model "{said.model.name}" {SHARED_BATCH}. '
        "Its error may quote their input, so it goes only to the gateway's log. If your input is "
        "valid, retry"
    )
    error.detail, error.shared = said.text, True
    return error
