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
    models: Sequence[tuple[str, str, str]] = ()  # each model, replica and its newest's state
    versions: Sequence[tuple[str, str, str, str]] = ()  # each model, version, replica and state
    states: Sequence[str] = ()  # every possible state

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield GaugeMetricFamily("gateway_ready", "1 if the readiness probe passes.", self.ready)
        up = GaugeMetricFamily("gateway_replica_up", "1 if Triton answers.", labels=["replica"])
        for address, is_up in self.replicas:
            up.add_metric([address], is_up)
        yield up
        text = "1 for the state that a model's newest version is in on a replica."
        yield self._states("gateway_model_health", text, ["model", "replica"], self.models)
        text, labels = "The same for each version that is loaded.", ["model", "version", "replica"]
        yield self._states("gateway_version_health", text, labels, self.versions)

    def _states(
        self, name: str, text: str, labels: list[str], rows: Sequence[tuple[str, ...]]
    ) -> GaugeMetricFamily:
        family = GaugeMetricFamily(name, text, labels=[*labels, "state"])
        for *values, current in rows:
            for state in self.states:
                family.add_metric([*values, state], state == current)
        return family
