"""How far a request has got, and where its time went."""

from time import monotonic

_MOST_STAGES = 64  # each piece of a split batch enters queue and triton


class Progress:
    sent = False  # some call has taken it to Triton
    in_pieces = False  # as several calls
    answered = False  # and one has had a response
    version = ""  # of the model that gave it
    # While a rollout runs: the seconds of its batches in the model, and its own part of those.
    ran = cost = 0.0

    def __init__(self, arrived: float) -> None:
        self.arrived = arrived
        self.stages = [("upload", arrived)]  # each with its start
        self.seconds: dict[str, float] = {}  # by stage, once it has ended

    def enter(self, stage: str) -> None:
        if len(self.stages) < _MOST_STAGES or stage == "encode":
            self.stages.append((stage, monotonic()))

    def spent(self) -> dict[str, float]:
        """The seconds in each stage so far."""
        totals: dict[str, float] = {}
        end = monotonic()
        for stage, start in reversed(self.stages):
            totals[stage] = totals.get(stage, 0.0) + end - start
            end = start
        return totals

    def end(self) -> None:
        self.seconds = self.spent()
