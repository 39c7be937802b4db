"""What the coordinator and the workers tell each other about rollouts."""

from typing import NamedTuple

from gateway.rollouts.standing import Standing
from gateway.rollouts.tally import Tally
from gateway.runtime.board import Table
from gateway.runtime.messages import Method


class Stage(NamedTuple):
    """What a worker needs. It holds only for the rollout with this key."""

    key: str
    weight: float
    runs: bool
    gateways: int  # that take part, and share what shadows may use at full load


# Both by name. A rollout has neither until this gateway has read the store.
STAGES = Table[str, Stage]("rollout stages")
STANDINGS = Table[str, tuple[str, Standing]]("rollout standings")  # each after its key

# The name, the key, the stage, and what has come since the last time. It is never sent again.
TALLY = Method[[str, str, float, Tally], None]("rollout tally")
