"""The status page's recent events. Any process or thread adds them, and the board has the last."""

import time
from collections import deque
from typing import Literal, NamedTuple

from gateway.runtime.board import Table

Kind = Literal["health", "ejection", "restart", "load", "reload", "store", "rollout"]

MAX_EVENTS = 4000
_MAX_DETAIL = 500


class Event(NamedTuple):
    at: float  # on the wall clock
    kind: Kind
    text: str  # any tenant may read it; if there is a model, it follows the model's name
    detail: str  # may quote an error or name any model, so not every tenant may read it
    warning: bool
    model: str
    version: str
    replica: str


EVENTS = Table[int, Event]("events")  # numbered in the order of their arrival


class PendingEvents:
    def __init__(self) -> None:
        self._events = deque[Event](maxlen=MAX_EVENTS)

    def __bool__(self) -> bool:
        return bool(self._events)

    def add(
        self,
        kind: Kind,
        text: str,
        detail: str = "",
        *,
        warning: bool = False,
        model: str = "",
        version: str = "",
        replica: str = "",
    ) -> None:
        detail = detail[:_MAX_DETAIL].encode(errors="replace").decode()
        self._events.append(
            Event(time.time(), kind, text, detail, warning, model, version, replica)
        )

    def take(self) -> list[Event]:
        return [self._events.popleft() for _ in range(len(self._events))]


events = PendingEvents()
