"""The rows of the board that say what the coordinator's polls have found."""

from typing import NamedTuple

from gateway.runtime.board import Table, Value
from gateway.runtime.messages import Method
from gateway.tensors.model import Model
from gateway.triton.catalog import Counters

Place = tuple[str, str]  # a replica's address, and the key of a model there


class ReplicaState(NamedTuple):
    target: str  # the name in the settings that has resolved to it
    up: bool
    problem: str
    frozen_since: float | None
    epoch: int
    control_is_late: bool
    restrictions: dict[str, str]
    ambiguous: frozenset[str]


REPLICAS = Table[str, ReplicaState]("replicas")
MODELS = Table[Place, Model]("models")
COUNTERS = Table[Place, Counters]("counters")
COUNTED_AT = Table[str, float]("counted at")
UNRESOLVED = Value[dict[str, str]]("unresolved", {})

# Each takes an address.
REFRESH = Method[[str], None]("refresh")
RECHECK = Method[[str, bool], None]("recheck")  # and whether a worker has found it down
CHECK_CONFIG = Method[[str, str], None]("check config")  # and a model's name
