"""Lets a decoding or encoding job stop early, or ask CpuExecutor to move it to a thread."""

import threading
from contextvars import ContextVar

abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)
on_the_loop: ContextVar[bool] = ContextVar("on_the_loop", default=False)

WORK_PER_STRING = 100  # finding one BYTES element takes as long as parsing this much JSON
MANY = 4096  # Python takes a few milliseconds to loop over this many values


class Abandoned(Exception):
    pass


class ThreadRequired(Exception):
    pass


def stop_if_abandoned() -> None:
    """Ends a job in a thread once nobody waits for it."""
    if (flag := abandoned.get()) and flag.is_set():
        raise Abandoned


def require_thread() -> None:
    """Call this before slow work. It does nothing in a thread, or in a job too small to matter.

    Any other job is aborted and run again in a thread, so it must have had no side effects yet.
    """
    if on_the_loop.get():
        raise ThreadRequired
