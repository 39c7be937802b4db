"""The rollouts' gauges. Each gateway shows the figures of all, so they do not add up."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from gateway.rollouts.figures import of_shadows, of_sides, standing_of, unread
from gateway.rollouts.published import STANDINGS
from gateway.rollouts.standing import State
from gateway.runtime.board import Board
from gateway.runtime.setup import settings_on


def rollout_metrics(board: Board) -> Iterator[Metric]:
    def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"gateway_rollout_{name}", text, labels=["name", *labels])

    gauges = (
        state := gauge("state", "1 for the state that a rollout is in.", "state"),
        weight := gauge("weight", "The percentage of callers that get the new version."),
        cause := gauge("rolled_back", "1 for what has rolled it back.", "cause"),
        requests := gauge("requests", "Requests that were judged in this stage.", "side"),
        errors := gauge("errors", "Those of them that failed.", "side"),
        latency := gauge("latency_seconds", "Their median time in the model.", "side"),
        agreement := gauge("agreement", "The share of the compared answers that agreed."),
    )
    for name, rollout in settings_on(board).rollouts.items():
        standing = standing_of(name, rollout, board[STANDINGS]) or unread(rollout)
        for each in State:
            state.add_metric([name, each], each is standing.state)
        weight.add_metric([name], standing.weight)
        if standing.cause:
            cause.add_metric([name, standing.cause], 1)
        for side, figures in of_sides(rollout, standing).items():
            requests.add_metric([name, side], figures["requests"])
            errors.add_metric([name, side], figures["errors"])
            if figures["p50_ms"] is not None:
                latency.add_metric([name, side], figures["p50_ms"] / 1000)
        if (agreed := of_shadows(standing)["agreement"]) is not None:
            agreement.add_metric([name], agreed)
    return (each for each in gauges if each.samples)
