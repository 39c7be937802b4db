"""Keeps retries to a fraction of the traffic, so that they cannot feed an overload."""

_RESERVE = 512  # enough to retry every request that was running on a lost replica
_PER_REQUEST = 0.1


class RetryBudget:
    def __init__(self) -> None:
        self._tokens = float(_RESERVE)

    def deposit(self) -> None:
        self._tokens = min(self._tokens + _PER_REQUEST, _RESERVE)

    def withdraw(self) -> bool:
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True
