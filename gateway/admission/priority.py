"""How much a request matters."""

import enum


class Priority(enum.IntEnum):
    """A lower number is served first and shed last."""

    URGENT = 0  # probes, and steps of a sequence that has begun
    HIGH = 1
    NORMAL = 2
    LOW = 3
