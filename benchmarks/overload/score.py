"""The figures of a finished load."""

import math
from collections import Counter

import numpy as np

WARM_UP = 2.0  # seconds at the start of a load that rates and shares leave out


def percentile_ms(seconds, percent):
    return float(np.percentile(seconds, percent)) * 1000 if seconds else math.nan


class Score:
    def __init__(self, loads, seconds, deadline=math.inf, warm_up=WARM_UP):
        self._began, self._seconds = loads[0].began, seconds
        samples = [sample for load in loads for sample in load.samples]
        self._good = [s for s in samples if s.outcome == "ok" and s.latency <= deadline]
        self.outcomes = Counter(sample.outcome for sample in samples)
        self.rate = self.rate_between(warm_up, seconds)

        def latencies(among):
            return [sample.latency for sample in among if sample.due >= self._began + warm_up]

        served, shed = latencies(self._good), latencies(s for s in samples if s.outcome == "shed")
        count = max(len(latencies(samples)), 1)
        self.served, self.shed = len(served) / count, len(shed) / count
        self.lost = 1 - (len(served) + len(shed)) / count
        self.served_ms = percentile_ms(served, 50)
        self.refusal_ms = percentile_ms(shed, 50)
        self.lateness_ms = percentile_ms([sample.late for sample in samples], 99)

    def rate_between(self, start, end):
        """Answers per second, counting only those that met their deadline."""
        return sum(start <= s.ended - self._began < end for s in self._good) / (end - start)

    def recovery(self, start, end, wanted):
        """Seconds from `start` until goodput is back above `wanted`.

        It must be above that both over the next second and over all the time left until `end`.
        """
        for at in np.arange(start, end - 1, 0.1):
            if min(self.rate_between(at, at + 1), self.rate_between(at, end)) > wanted:
                return at - start
        return math.inf
