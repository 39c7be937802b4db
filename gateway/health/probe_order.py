"""A probe that the rules of health have decided to send."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gateway.health.evidence import HUNG_AFTER_AT_MOST
from gateway.health.probes import ProbeRequest

if TYPE_CHECKING:
    from gateway.health.tracker import ModelTracker


@dataclass(frozen=True, slots=True)
class ProbeOrder:
    """Its result goes to `HealthEvaluator.probe_ended`."""

    tracker: "ModelTracker"
    sample: str
    sent_at: float
    may_be_refused: bool = False
    random_integers: bool = False
    force_shm: bool = False
    routine: bool = False
    alone: tuple[str, ...] = ()  # the keys of the models that are reserved for it
    beside_callers: bool = False  # it does not wait for the end of their requests inside

    def request(self) -> ProbeRequest:
        tracker, probes = self.tracker, self.tracker.evidence.probes
        unknown = probes.latency is None and not tracker.rules.hung_after  # how long it takes
        return ProbeRequest(
            tracker.replica.address,
            tracker.model.key,
            self.sample,
            self.random_integers,
            self.force_shm,
            checks_output=tracker.rules.supplied,
            may_fill_batch=probes.raises or not probes.failures,
            timeout=HUNG_AFTER_AT_MOST if unknown else 0,
        )
