"""How a long job of decoding or encoding learns that it is to stop, or to move."""

import threading
from contextvars import ContextVar

abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)
on_the_loop: ContextVar[bool] = ContextVar("on_the_loop", default=False)

MANY = 4096  # values that take Python a few milliseconds


class Abandoned(Exception):
    pass


class ThreadRequired(Exception):
    pass


def stop_if_abandoned() -> None:
    """Ends a job in a thread once nobody waits for it."""
    if (flag := abandoned.get()) and flag.is_set():
        raise Abandoned


def require_thread() -> None:
    """To be called before slow work. A job that is too short to matter carries on.

    Any other begins again in a thread, so it must have changed nothing so far.
    """
    if on_the_loop.get():
        raise ThreadRequired
