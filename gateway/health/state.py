"""The state of one version of a model on one replica. No I/O; the time is passed in.

`evidence.py` turns facts into findings. `advance` alone turns findings into a state, by one table.
Callers' failures are no finding, because their input may be at fault.
"""

from __future__ import annotations

import enum
from collections.abc import Container
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from gateway.health.evidence import Evidence
    from gateway.health.probes import ProbeRecord


class State(enum.StrEnum):
    HEALTHY = "healthy"
    UNVERIFIED = "unverified"
    HUNG = "hung"
    FAILED = "failed"
    ABSENT = "absent"


class Cause(enum.StrEnum):
    """A finding, and then why a model is in its state. explain.py has the words for each."""

    REPLICA_DOWN = enum.auto()
    PROCESS_GONE = enum.auto()
    STICKY_FAULT = enum.auto()
    STALLED = enum.auto()
    FAILS_UNLIKE_PEERS = enum.auto()
    PROBE_FAILS = enum.auto()
    WRONG_OUTPUT = enum.auto()
    PROBE_PASSES = enum.auto()
    FIRST_PROBE = enum.auto()
    UNDECIDED = enum.auto()  # its first probes have failed, and more follow. Shown as FIRST_PROBE
    PROBE_OFF = enum.auto()
    HAS_EFFECTS = enum.auto()
    UNKNOWN_INTEGERS = enum.auto()
    PROBE_WITHHELD = enum.auto()
    REFUSES = enum.auto()
    SERVES = enum.auto()
    STEP = enum.auto()
    NOT_PROBED_YET = enum.auto()


_ANY = frozenset(State)

# A finding, the states that it leads from, and the one that it leads to. The first that fits wins.
TRANSITIONS: tuple[tuple[Cause, Container[State], State], ...] = (
    (Cause.REPLICA_DOWN, _ANY, State.ABSENT),
    (Cause.PROCESS_GONE, _ANY, State.FAILED),
    (Cause.STICKY_FAULT, _ANY, State.FAILED),
    (Cause.STALLED, _ANY, State.HUNG),
    (Cause.FAILS_UNLIKE_PEERS, _ANY, State.FAILED),
    (Cause.PROBE_FAILS, _ANY, State.FAILED),
    (Cause.WRONG_OUTPUT, _ANY, State.FAILED),
    (Cause.PROBE_PASSES, _ANY, State.HEALTHY),
    (Cause.FIRST_PROBE, _ANY, State.ABSENT),  # a supplied probe must pass first
    (Cause.UNDECIDED, {State.ABSENT}, State.ABSENT),
    (Cause.PROBE_OFF, _ANY, State.UNVERIFIED),
    (Cause.HAS_EFFECTS, _ANY, State.UNVERIFIED),
    (Cause.UNKNOWN_INTEGERS, _ANY, State.UNVERIFIED),
    (Cause.PROBE_WITHHELD, _ANY, State.UNVERIFIED),
    (Cause.REFUSES, _ANY, State.UNVERIFIED),
    (Cause.SERVES, _ANY, State.HEALTHY),
    (Cause.STEP, _ANY, State.UNVERIFIED),
    (Cause.NOT_PROBED_YET, _ANY, State.UNVERIFIED),
)


class ModelHealth(NamedTuple):
    name: str
    version: str
    evidence: Evidence  # a copy, as it was at the last `advance`
    state: State = State.ABSENT
    cause: Cause = Cause.FIRST_PROBE
    since: float = 0.0  # when it entered the state

    @property
    def ready(self) -> bool:
        return self.state in (State.HEALTHY, State.UNVERIFIED)

    @property
    def down(self) -> bool:
        return self.state in (State.HUNG, State.FAILED)

    @property
    def replica_is_down(self) -> bool:
        return self.cause == Cause.REPLICA_DOWN

    @property
    def probes(self) -> ProbeRecord:
        return self.evidence.probes


def advance(health: ModelHealth, findings: Container[Cause], now: float) -> ModelHealth:
    """With no finding, the model is absent and waits for its first probe."""
    state, cause = State.ABSENT, Cause.FIRST_PROBE
    for finding, sources, target in TRANSITIONS:
        if finding in findings and health.state in sources:
            state, cause = target, cause if finding is Cause.UNDECIDED else finding
            break
    since = health.since if state is health.state and health.since else now
    return ModelHealth(health.name, health.version, health.evidence, state, cause, since)


def newest_version(found: list[ModelHealth]) -> str:
    """Of one model. What a replica had when it went down counts only if no other has any."""
    live = [health for health in found if not health.replica_is_down] or found
    return max((health.version for health in live), key=int, default="")
