"""Which models leave a replica, to make room or because they are idle. No I/O."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Loaded:
    name: str
    used_at: float
    busy: bool = False
    kept: bool = False
    steps: Collection[str] = ()
    shared: bool = False  # lately called by a model or client that cannot have it loaded again


def in_order(loaded: Iterable[Loaded], coming: Collection[str]) -> Iterator[Loaded]:
    """Those that may leave, the least recently used first. A step follows its ensembles."""
    left = sorted(loaded, key=lambda each: each.used_at)
    while True:
        needed = {*coming, *(step for each in left for step in each.steps)}
        free = (each for each in left if not (each.busy or each.kept or each.name in needed))
        if (first := next(free, None)) is None:
            return
        left.remove(first)
        yield first


def make_room(loaded: list[Loaded], coming: set[str], limit: int) -> list[Loaded] | None:
    """What must leave for the `coming` models to fit. None if too few can leave now."""
    excess = len(coming.union(each.name for each in loaded)) - limit
    leaving = [each for _, each in zip(range(excess), in_order(loaded, coming), strict=False)]
    return leaving if len(leaving) >= excess else None


def is_hasty(leaving: list[Loaded], loaded: list[Loaded], coming: set[str]) -> bool:
    """Whether a shared model would leave only because a better choice is busy or loading."""
    if not any(each.shared for each in leaving):
        return False
    busy = {each.name for each in loaded if each.busy}
    at_rest = [replace(each, busy=False, kept=each.kept or each.shared) for each in loaded]
    return any(each.name in busy for each in in_order(at_rest, coming))


def can_ever_fit(loaded: list[Loaded], coming: set[str], limit: int) -> bool:
    return make_room([replace(each, busy=False) for each in loaded], coming, limit) is not None


def surplus(
    loaded: list[Loaded], coming: set[str], limit: int | None, idle_before: float
) -> Iterator[tuple[Loaded, bool]]:
    """What leaves though no request asks for room, each with whether it is only for being idle."""
    excess = len(coming.union(each.name for each in loaded)) - (limit or math.inf)
    for each in in_order(loaded, coming):
        if excess <= 0 and each.used_at >= idle_before:
            return
        yield each, excess <= 0
        excess -= 1
