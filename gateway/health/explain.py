"""A model's state in words: why it is so, since when, and what to do about it."""

import time
from datetime import UTC, datetime

from gateway.health.state import Cause, ModelHealth, State

WITHHELD = "only an admin sees the error's text"
_GIVE_A_PROBE = "give it real input in models.{name}.probe"
_WORDS: dict[str, tuple[str, str]] = {
    Cause.PROCESS_GONE: (
        "one of its processes has died",
        "restart Triton, and check whether its memory ran out",
    ),
    Cause.STICKY_FAULT: (
        "a generated probe has left it failing every request: {error}",
        f"restart Triton, and {_GIVE_A_PROBE}",
    ),
    Cause.STALLED: (
        "work is waiting, and none has completed for {silence:g} s",
        "restart Triton; if the model is only slow, set models.{name}.hung_after_ms",
    ),
    Cause.PROBE_FAILS: (
        "its probe fails: {error}",
        "read Triton's log, check what the model depends on, and restart Triton",
    ),
    Cause.WRONG_OUTPUT: (
        "its probe fails: {error}",
        "roll the model back, or correct models.{name}.probe",
    ),
    Cause.FAILS_UNLIKE_PEERS: (
        "it fails a probe that passes on another replica, or passed before a restart: {error}",
        "read this replica's log, and check what the model depends on",
    ),
    Cause.PROBE_PASSES: ("it passes its probe", ""),
    Cause.SERVES: ("it completes inferences", ""),
    Cause.REFUSES: (
        "it refuses every generated probe, and has none of its own",
        f"read its last error, as it may be broken; if it is not, {_GIVE_A_PROBE}",
    ),
    Cause.PROBE_WITHHELD: (
        "it crashed, hung or broke during a generated probe, which is therefore not sent again",
        _GIVE_A_PROBE,
    ),
    Cause.PROBE_OFF: (
        "its probe is off",
        "remove `probe: off` from models.{name}, and from its steps, to verify it",
    ),
    Cause.HAS_EFFECTS: (
        "it gets no generated probe, since `retry: false` says that a run has effects",
        "if some input is harmless, give it in models.{name}.probe",
    ),
    Cause.UNKNOWN_INTEGERS: (
        "it gets no generated probe, since an invented integer could break it on a GPU",
        _GIVE_A_PROBE,
    ),
    Cause.STEP: ("it is probed only through its ensemble", "verify that ensemble"),
    Cause.NOT_PROBED_YET: (
        "it completes other clients' requests, and will be probed when it is idle",
        "wait, or set models.{name}.probe, which is always sent",
    ),
    Cause.FIRST_PROBE: (
        "waiting for its first probe",
        "wait; if this lasts, look for the model's errors in Triton's log",
    ),
    Cause.REPLICA_DOWN: ("its replica is down", "start Triton, or check its address"),
}


def reason(health: ModelHealth, quote: bool = True, grows: bool = True) -> str:
    """`quote`: with the model's own error, which may hold any tenant's input.

    `grows`: a hang's length is counted up to now. That does not suit a text that is kept.
    """
    silence = round(health.evidence.hung_for, 2)
    if grows and (since_then := time.monotonic() - health.since) >= 1:
        silence = round(silence + since_then)
    error = health.probes.error if quote else WITHHELD
    return _WORDS[health.cause][0].format(silence=silence, error=error)


def request_error(health: ModelHealth, admin: bool, quote: bool) -> str:
    """A request's error can quote its input, unless a probe has met the very same."""
    error = health.evidence.error
    general = quote and error == health.probes.error
    return error if admin or general or not error else f"{WITHHELD}; the log has it"


def fix(health: ModelHealth) -> str:
    """Empty if there is nothing to do."""
    return _WORDS[health.cause][1].format(name=health.name)


def summary(health: ModelHealth, quote: bool = True) -> str:
    """Such as "hung since 2025-01-31T03:12:09+00:00: work is waiting, ...; restart Triton"."""
    text = f"{health.state} since {wall_time(health.since)}: {reason(health, quote)}"
    return "; ".join(filter(None, [text, fix(health)]))


def predicate(health: ModelHealth) -> str:
    return "has failed" if health.state == State.FAILED else f"is {health.state}"


def label(health: ModelHealth, newest: bool) -> str:
    return f'model "{health.name}"' + ("" if newest else f" version {health.version}")


def wall_time(monotonic: float) -> str:
    when = datetime.fromtimestamp(time.time() - time.monotonic() + monotonic, UTC)
    return when.isoformat(timespec="seconds")
