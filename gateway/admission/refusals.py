"""What a caller is told when a model's scheduler refuses it."""

from gateway.errors import Overloaded, Unavailable


def unavailable(model: str, fault: str) -> Unavailable:
    return Unavailable(f'model "{model}" is {fault or "on no replica that is up"}; retry later')


def being_probed(model: str) -> Unavailable:
    return Unavailable(
        f'model "{model}" is being probed, which takes longer than the deadline allows; retry'
    )


def no_room(model: str) -> Overloaded:
    return Overloaded(
        f'the gateway had no room in time for another reply of model "{model}" '
        "(limits.max_queued_bytes); retry later, or allow more with X-Timeout-Ms",
        reason="bytes",
    )


def too_late(
    model: str, needed: float, left: float, wait: float, ahead: float, fit: int
) -> Overloaded:
    room = f" (about {fit} requests can start in time, and {ahead:.0f} are ahead of this one)"
    room = room if ahead >= max(fit / 2, 1) else ""  # otherwise the queue is not the cause
    return Overloaded(
        f'model "{model}" is overloaded: an answer would take about {needed * 1000:.0f} ms, and '
        f"the deadline leaves {max(left, 0) * 1000:.0f} ms{room}; "
        "retry later, or allow more with X-Timeout-Ms",
        reason="deadline",
        retry_after=wait,
    )


def too_many_items(model: str, rows: int, needed: float, left: float, fit: int) -> Overloaded:
    return Overloaded(
        f'model "{model}" would take about {needed * 1000:.0f} ms for these {rows} items, and the '
        f"deadline leaves {left * 1000:.0f} ms; about {fit} items would fit: send fewer in a "
        "request, or allow more with X-Timeout-Ms",
        reason="deadline",
    )


def over_max_wait(model: str, max_wait: float, wait: float) -> Overloaded:
    return Overloaded(
        f'model "{model}" is overloaded: the wait is longer than {max_wait * 1000:.0f} ms '
        "(max_queue_ms); retry later",
        reason="queue_time",
        retry_after=wait,
    )


def none_to_wait_for(waiting: int) -> Overloaded:
    return Overloaded(
        f"no Triton with this model has come yet, and {waiting} requests are waiting for one "
        "(limits.max_queued_requests); retry later",
        reason="queue_full",
    )


def queue_full(model: str, waiting: int, wait: float = 1.0, where: str = "") -> Overloaded:
    return Overloaded(
        f'model "{model}" is overloaded: {waiting} requests are waiting{where} '
        "(limits.max_queued_requests); retry later",
        reason="queue_full",
        retry_after=wait,
    )
