"""What probes have shown about a model, and which sample to try next. No I/O.

A sample names a probe's input. It is a kind of values, such as "zeros", and perhaps the shapes
that a caller has used, as in 'zeros {"X":[64]}'. samples.py turns it into tensors.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

SUPPLIED = "supplied"  # the sample that the settings give
_MAX_SHAPES = 3


class ProbeStatus(enum.StrEnum):
    UNTRIED = "untried"  # no sample has passed, and some are left to try
    ACCEPTED = "accepted"
    REFUSED = "refused"  # it has refused every sample
    WITHHELD = "withheld"  # a sample crashed or hung it, and no safe one is left
    INDIRECT = "indirect"  # a step, probed through its ensemble
    OFF = "off"  # by the settings, or because no generated input is safe


class Outcome(enum.Enum):
    PASSED = enum.auto()
    WRONG_OUTPUT = enum.auto()
    REFUSED = enum.auto()  # the model answered with an error
    SHARED = enum.auto()  # its batch failed, perhaps through another request's input
    REJECTED = enum.auto()  # it was refused before it reached the model
    CRASHED = enum.auto()  # the model's process died
    LOST = enum.auto()  # Triton died, or never answered
    NOT_RUN = enum.auto()
    CROWDED = enum.auto()  # it was not sent, as callers' requests did not end in time
    UNKNOWN = enum.auto()  # its worker has died or frozen


class ProbeRequest(NamedTuple):
    """All that a worker needs to send one."""

    address: str
    key: str
    sample: str
    random_integers: bool
    force_shm: bool
    checks_output: bool
    may_fill_batch: bool  # if it shares a failed batch
    timeout: float  # only delays a restart of Triton


@dataclass(frozen=True, slots=True)
class ProbeResult:
    outcome: Outcome
    seconds: float = 0.0
    error: str = ""
    transport: str | None = None


@dataclass
class ProbeRecord:
    """For one version of a model on one replica, since Triton loaded it."""

    status: str = ProbeStatus.UNTRIED
    sample: str = ""  # the one that has passed
    confirmed: bool = False  # it has passed a whole round
    refused: list[str] = field(default_factory=list)
    reaches_model: str = ""  # a sample that the model itself refuses, which shows that it is alive
    tripped_by: str = ""  # the first that the model answered with a sticky fault
    refuses_random_integers: bool = False
    unlike_its_peers: bool = False  # it serves callers, yet refuses what passes on other replicas

    failures: int = 0  # rounds in a row, of a sample that should pass
    raises: bool = False  # the last of those was an error, and not a wrong output
    passes: int = 0  # in a row
    last_answered: bool = True  # false if the last probe was lost, or could not be sent
    last_ok: bool = True  # stays true if it only refuses samples that never passed
    error: str | None = None
    error_at: float = 0.0

    began: float = 0.0  # when the last finished round began
    ended: float = 0.0
    first_refused_at: float = 0.0
    refused_at: float = 0.0  # by the model itself
    latency: float | None = None  # of the last probe
    quickest: float = 0.0
    cost: float = 0.0  # the smoothed duration of a probe, which sets the gap between probes
    transport: str | None = None

    def record(self, sample: str, result: ProbeResult, should_pass: bool, now: float) -> None:
        outcome = result.outcome
        self.transport = result.transport or self.transport
        if outcome is Outcome.PASSED:
            if not (self.sample or self.failures):
                self.error = None  # earlier refusals were only part of the search
            self.sample, self.passes = sample, self.passes + 1
        else:
            self.error, self.error_at = result.error, now
        self.last_answered = outcome not in (Outcome.CRASHED, Outcome.LOST, Outcome.NOT_RUN)
        if not self.last_answered:
            self.passes, self.last_ok = 0, not self.sample
            return
        if outcome is not Outcome.PASSED:
            if should_pass:
                self.failures, self.last_ok = self.failures + 1, False
                self.raises = outcome is Outcome.REFUSED
            if not self.sample and sample not in self.refused:
                self.refused.append(sample)
                self.first_refused_at = self.first_refused_at or now
        if outcome is not Outcome.REJECTED:
            self.took(result.seconds)

    def round_passed(self) -> None:
        """One pass is not enough to clear a failure, since only one instance may be broken."""
        self.confirmed, self.failures, self.last_ok = True, 0, True

    def took(self, seconds: float) -> None:
        # The cost rises gradually, because one slow probe may only have been queued, or hung.
        ceiling = seconds / 5 if self.latency is None else max(5 * self.cost, 0.2)
        self.cost = min(seconds, ceiling)
        self.latency, self.quickest = seconds, min(seconds, self.quickest or seconds)


@dataclass(slots=True)
class ProbeHistory:
    """For one version of a model. All replicas share it, and it outlasts their restarts."""

    shapes: list[str] = field(default_factory=list)  # that callers have used with success
    passed: list[str] = field(default_factory=list)
    harmful: list[str] = field(default_factory=list)  # never passed, and crashed or hung it
    lost_once: list[str] = field(default_factory=list)  # perhaps by no fault of the sample's
    random_integers_passed: bool = False
    random_integers_harm: bool = False
    broken_on: str = ""  # a sample that passed, began to raise, and has not passed anywhere since
    tripped: bool = False  # a sample left it failing every request, so no new one is ever tried
    healed_after: float = 0.0  # the silence for which it was last reloaded, or Triton restarted
    healed_at: float = 0.0
    inputs: str = ""  # the model's, as they were when all this was learned

    def learn(self, shapes: str) -> None:
        if shapes and shapes not in self.shapes and len(self.shapes) < _MAX_SHAPES:
            self.shapes.append(shapes)

    def record_pass(self, sample: str) -> None:
        self.broken_on = ""
        if sample not in self.passed:
            self.passed.append(sample)

    def record_loss(self, sample: str, to_blame: bool) -> None:
        """The probe got no answer. Unless it is clearly `to_blame`, it gets a second chance."""
        if sample not in self.passed and sample not in self.harmful:
            (self.harmful if to_blame or sample in self.lost_once else self.lost_once).append(
                sample
            )

    @property
    def has_faults(self) -> bool:
        return bool(self.harmful or self.lost_once or self.broken_on or self.random_integers_harm)

    def forget_faults(self) -> None:
        """For a model that has been loaded anew, and so may have been mended."""
        self.harmful, self.lost_once, self.broken_on = [], [], ""
        self.random_integers_harm = False

    def samples(self, kinds: Sequence[str], guesses: Sequence[str], likely: str = "") -> list[str]:
        """All that may be tried, in order.

        `guesses` are further shapes. `likely` is a kind that a similar model has accepted.
        """
        kinds = [] if self.tripped else sorted(kinds, key=lambda kind: kind != likely)
        untried = [f"{kind} {shapes}".strip() for shapes in ("", *self.shapes) for kind in kinds]
        untried += [f"zeros {shapes}" for shapes in guesses if "zeros" in kinds]
        return [*self.passed, *(sample for sample in untried if not self._may_harm(sample))]

    def _may_harm(self, sample: str) -> bool:
        """Either the values or the shapes may have done the harm, so neither is used again."""
        kind, shapes = split_sample(sample)
        return any(kind == k or shapes == s for k, s in map(split_sample, self.harmful))


def split_sample(sample: str) -> tuple[str, str]:
    kind, _, shapes = sample.partition(" ")
    return kind, shapes
