"""What each worker tells the coordinator about its calls, when there is something to tell."""

from typing import NamedTuple

from gateway.admission.controller import Load
from gateway.routing.observations import Observations
from gateway.runtime.board import Table
from gateway.runtime.messages import Method
from gateway.triton.published import Place


class WorkerNews(NamedTuple):
    observations: dict[Place, Observations | None]  # those that have changed
    loads: list[Load]
    queued: dict[str, int]  # by the model's name
    used: set[str]  # the names that callers have asked for
    answered_at: dict[str, float]  # by replica: when it last answered an inference
    uses_shm: bool
    asks_for_triton: bool  # under `scale_to_zero`, and none has come
    problem: str  # why this worker is not ready


NEWS = Method[[WorkerNews], None]("news")
# All are by the worker's pid.
LOADS = Table[int, list[Load]]("loads")
QUEUED = Table[int, dict[str, int]]("queued")
ASKING = Table[int, bool]("asking for a Triton")
