"""Lets a long job in a thread stop once nobody waits for it."""

import threading
from contextvars import ContextVar

abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class Abandoned(Exception):
    pass


def checkpoint() -> None:
    if (flag := abandoned.get()) and flag.is_set():
        raise Abandoned
