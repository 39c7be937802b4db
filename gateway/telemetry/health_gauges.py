"""The health gauges, which are the same in every worker.

Other metrics are kept in files. These are not, because a replica's series must vanish with it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily


@dataclass(frozen=True, slots=True)
class HealthGauges:
    ready: bool = False
    replicas: Sequence[tuple[str, bool]] = ()  # each address, and whether it is up
    models: Sequence[tuple[str, str, str]] = ()  # each model, replica and current state
    states: Sequence[str] = ()  # every possible state

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield GaugeMetricFamily("gateway_ready", "1 if the readiness probe passes.", self.ready)
        up = GaugeMetricFamily("gateway_replica_up", "1 if Triton answers.", labels=["replica"])
        for address, is_up in self.replicas:
            up.add_metric([address], is_up)
        yield up
        health = GaugeMetricFamily(
            "gateway_model_health",
            "1 for the state that a model is in on a replica.",
            labels=["model", "replica", "state"],
        )
        for model, address, current in self.models:
            for state in self.states:
                health.add_metric([model, address, state], state == current)
        yield health
