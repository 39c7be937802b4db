"""The rows of the board, and the calls, through which the coordinator and workers share health."""

from typing import NamedTuple

from gateway.health.probes import ProbeHistory, ProbeRequest, ProbeResult
from gateway.health.state import ModelHealth
from gateway.runtime.board import Table, Value
from gateway.runtime.messages import Method
from gateway.triton.published import Place


class ReplicaVerdict(NamedTuple):
    up: bool
    problem: str
    needs_restart: str
    since: float


class Verdict(NamedTuple):
    not_ready: str = "starting"  # the reason; empty when ready
    needs_restart: str = ""  # the reason
    others_busy: bool = False  # a restart would end requests to models that work


HEALTH = Table[Place, ModelHealth]("health")
REPLICA_HEALTH = Table[str, ReplicaVerdict]("replica health")
HISTORIES = Table[str, ProbeHistory]("probe histories")  # by model key
VERDICT = Value("verdict", Verdict())

# A worker asks. This takes a model's name, or "" for all, and a timeout. It gives those that fail.
PROBE_NOW = Method[[str, float], set[Place]]("probe now")

# The coordinator asks.
PROBE = Method[[ProbeRequest], ProbeResult]("probe")
# A number for it, a replica, model keys, and whether callers' calls there must have ended.
RESERVE = Method[[int, str, list[str], bool], bool]("reserve")
RELEASE = Method[[int], None]("release")
