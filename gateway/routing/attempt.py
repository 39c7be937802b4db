"""One attempt to run a request: a scheduler's job, with all that its call needs."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from gateway.admission.job import Job, Permit
from gateway.config.settings import Settings
from gateway.context.caller import Caller
from gateway.context.progress import Progress
from gateway.runtime.fifo import Position
from gateway.tensors.model import Model
from gateway.tensors.tensor import PROBE_ID, Reply, Request


@dataclass(eq=False, slots=True, kw_only=True)
class Attempt(Job):
    """A retry is a copy, made with `dataclasses.replace`."""

    request: Request
    version: str  # for Triton: empty for the latest
    caller: Caller
    progress: Progress
    timeout: float
    may_run_twice: bool = False
    may_load: bool = False  # its model, if that has just been unloaded
    asked: tuple[str, str] = ("", "")  # the name and the version that the caller gave
    trace_headers: tuple[tuple[str, str], ...] = ()
    position: Position | None = None  # in its sequence
    filling: Sequence[Request] = ()  # rows that follow its own, and belong to nobody
    force_shm: bool = False  # use shared memory however small the tensors are

    on_send: Callable[[Permit], None] | None = None  # runs in the call's task

    # The dispatcher writes these.
    answer: asyncio.Future[Reply | None] = field(init=False)  # gives None for an empty stream
    address: str = field(default="", init=False)
    granted_at: float = field(default=0.0, init=False)


def own_attempt(
    settings: Settings, model: Model, request: Request, timeout: float, **more: Any
) -> Attempt:
    """For a request that the gateway makes itself. Nothing ends it at its deadline."""
    now = monotonic()
    return Attempt(
        settings,
        model,
        now + timeout,
        rows=request.rows,
        request=request,
        version=model.version,
        caller=Caller(PROBE_ID),
        progress=Progress(now),
        timeout=timeout,
        **more,
    )
