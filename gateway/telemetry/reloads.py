"""The metrics of reloads. The master, which has no metrics, may be the one that counts them."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gateway.runtime.published_settings import PublishedSettings
from gateway.runtime.state_dir import SharedStateDir


class ReloadMetrics:
    def __init__(self, state_dir: SharedStateDir) -> None:
        self._published = PublishedSettings(state_dir)

    def collect(self) -> Iterator[Metric]:
        reloads = self._published.reloads()
        text = "Changes of the config file, and SIGHUPs."
        counts = CounterMetricFamily("gateway_config_reloads", text, labels=["result"])
        counts.add_metric(["ok"], reloads.ok)
        counts.add_metric(["error"], reloads.error)
        yield counts
        text = "1 while the config file is one that a reload has refused."
        yield GaugeMetricFamily("gateway_config_refused", text, bool(reloads.problem))
