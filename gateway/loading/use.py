"""When each model was last used, and whether it has requests, over all of a gateway's workers."""

from collections.abc import Callable, Set
from time import monotonic

from gateway.runtime.shared_numbers import MAX_WORKERS, Numbers

# A claim is the time until which it holds, so that those of a worker that dies end by themselves.
_CLAIM_LASTS = 3.0
LOOK_EVERY = 0.01  # for whoever waits until a model is open, or has no requests
_USED_AT, _OTHERS_AT, _CLOSED_UNTIL, _WORKERS = range(4)


class ModelUse:
    """For all versions of one model, on all replicas."""

    def __init__(self, numbers: Numbers, name: str, busy: set["ModelUse"]) -> None:
        self.name = name
        self.requests = 0  # of this worker
        self._block = numbers.block(_WORKERS + MAX_WORKERS, "use", name)
        self._own = _WORKERS + numbers.row
        self._busy = busy

    def begin(self) -> None:
        self.requests += 1
        if self.requests == 1:
            self._busy.add(self)
            self.renew()

    def renew(self) -> None:
        self._block[self._own] = monotonic() + _CLAIM_LASTS

    def hand_over(self) -> None:
        """Its requests are all inside Triton, which finishes them even after an unload."""
        self._block[self._own] = 0.0

    def end(self) -> None:
        self.touch()
        self.requests -= 1
        if not self.requests:
            self._busy.discard(self)
            self._block[self._own] = 0.0

    def touch(self) -> None:
        self._block[_USED_AT] = monotonic()

    def saw_others(self, at: float) -> None:
        self._block[_OTHERS_AT] = max(at, self._block[_OTHERS_AT])

    def forget_others(self) -> None:
        self._block[_OTHERS_AT] = 0.0

    @property
    def used_at(self) -> float:
        """By this gateway's callers."""
        return self._block[_USED_AT]

    @property
    def others_at(self) -> float:
        """When another model or client last used it. 0 if none has."""
        return self._block[_OTHERS_AT]

    @property
    def has_requests(self) -> bool:
        return max(self._block[_WORKERS:]) > monotonic()

    @property
    def closed(self) -> bool:
        """It is about to be unloaded, and takes no new request."""
        until = self._block[_CLOSED_UNTIL]
        return bool(until) and until > monotonic()

    def close(self) -> None:
        """Lasts for a few seconds, so call it again and again."""
        self._block[_CLOSED_UNTIL] = monotonic() + _CLAIM_LASTS

    def open(self) -> None:
        self._block[_CLOSED_UNTIL] = 0.0


class Uses(dict[str, ModelUse]):
    """By name. Ask only for names that Triton lists."""

    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        self._busy: set[ModelUse] = set()

    def __missing__(self, name: str) -> ModelUse:
        return self.setdefault(name, ModelUse(self._numbers, name, self._busy))

    def keep_only(self, names: Set[str]) -> None:
        for name in self.keys() - names:
            if not (self[name].requests or self[name].closed):
                del self[name]

    def renew(self, left_to_triton: Callable[[str], int]) -> None:
        for use in self._busy:
            if use.closed and left_to_triton(use.name) >= use.requests:
                use.hand_over()
            else:
                use.renew()
