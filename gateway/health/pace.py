"""How often health is evaluated. No I/O.

One evaluation takes longer the more models there are, and callers wait meanwhile. So a long one is
followed by a rest. Each poll of Triton is still evaluated, since the next replaces its timings.
"""

from gateway.health.snapshot import HealthSnapshot

_REST_FACTOR = 30  # times the CPU time of the last evaluation
_LONGEST_REST = 1.0


class EvaluationPace:
    def __init__(self) -> None:
        self._news: object = None
        self._rests_until = 0.0

    def is_due(self, news: object, snapshot: HealthSnapshot, now: float) -> bool:
        """`news` differs from the last after a poll, a reload, a restart or /health/deep."""
        if now >= self._rests_until or news != self._news:
            return True
        # Callers wait for the end of a pause, and avoid a model until its first probe has ended.
        return any(h.paused or not (h.warm or h.replica_is_down) for h in snapshot.all_models())

    def evaluated(self, news: object, cpu_seconds: float, now: float) -> None:
        self._news = news
        self._rests_until = now + min(_REST_FACTOR * cpu_seconds, _LONGEST_REST)
