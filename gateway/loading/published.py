"""The rows of the board, and the calls, through which the coordinator and workers share loading."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gateway.errors import Unavailable
from gateway.runtime.board import Board, Table, Value
from gateway.runtime.messages import Method
from gateway.tenants.tenant import Tenant
from gateway.triton.published import REPLICAS

_FIRST_BACKOFF, _LONGEST_BACKOFF = 2.0, 60.0


@dataclass(slots=True)
class Entries:
    """Holds only names that Triton lists."""

    wanted: dict[str, bool] = field(default_factory=dict)  # whether each is to be loaded
    steps: dict[str, list[str]] = field(default_factory=dict)  # of each ensemble that was loaded
    loading: list[tuple[str, str]] = field(default_factory=list)  # replica and model, oldest first
    unloading: frozenset[str] = frozenset()  # an admin's unloads that wait for requests
    # By model and replica: the backoff, when it ends, and the reason.
    failures: dict[str, dict[str, tuple[float, float, str]]] = field(default_factory=dict)

    def copy(self) -> "Entries":
        failures = {name: each.copy() for name, each in self.failures.items()}
        return Entries(
            self.wanted.copy(), self.steps.copy(), self.loading.copy(), self.unloading, failures
        )

    def being_loaded(self, address: str = "") -> list[str]:
        """On this replica, or on any."""
        return [name for at, name in self.loading if address in ("", at)]

    def with_steps(self, names: Iterable[str]) -> set[str]:
        return {each for name in names for each in (name, *self.steps.get(name, ()))}

    def record_load(self, name: str, address: str, reason: str, now: float) -> None:
        """`reason` is empty if it succeeded."""
        failures = self.failures.pop(name, {})
        last = failures.pop(address, (0.0,))[0]
        if reason:
            backoff = min(2 * last, _LONGEST_BACKOFF) or _FIRST_BACKOFF
            failures[address] = backoff, now + backoff, reason
        if failures:
            self.failures[name] = failures

    def backoff(self, name: str, address: str, now: float) -> tuple[float, str] | None:
        """The seconds until the model may be tried again, and why it failed. None if it may now."""
        _, ends_at, reason = self.failures.get(name, {}).get(address, (0.0, 0.0, ""))
        return (ends_at - now, reason) if now < ends_at else None


class Listing(NamedTuple):
    """The models in the replicas' repositories, loaded or not."""

    names: frozenset[str] = frozenset()
    error: str = ""  # why the last reading gave none


LEDGER = Value("ledger", Entries())
# By replica and model: whether it should be loaded there, and as of when.
HELD = Table[str, dict[str, tuple[bool, float]]]("held")
LISTING = Value("listing", Listing())
LISTED = Table[str, frozenset[str]]("listed")  # by replica
MISSED = Value("missed", frozenset[str]())  # they have left a replica, and are being loaded again

LIST_MODELS = Method[[], None]("list models")
LOAD_ON_DEMAND = Method[[str], None]("load on demand")
ADMIN_LOAD = Method[[Tenant, str, dict[str, Any]], dict[str, Any]]("admin load")
ADMIN_UNLOAD = Method[[Tenant, str, dict[str, Any]], dict[str, Any]]("admin unload")


def may_be_absent(board: Board, on_demand: bool) -> frozenset[str]:
    """Those that an admin has unloaded, or that a request would load."""
    unloaded = frozenset(name for name, wanted in board.get(LEDGER).wanted.items() if not wanted)
    return board.get(LISTING).names | unloaded if on_demand else unloaded


def load_failure(board: Board, name: str, now: float) -> Unavailable | None:
    """Why the model failed to load, while no replica may try it again."""
    if name not in (entries := board.get(LEDGER)).failures:
        return None
    live = (address for address, state in board[REPLICAS].items() if state.up)
    found = [entries.backoff(name, at, now) for at in live if name in board[LISTED].get(at, ())]
    if not found or not all(found):
        return None
    left, reason = min(filter(None, found))
    error = Unavailable(
        f'model "{name}" failed to load: {reason}; a request after {left:.1f} s tries again'
    )
    error.retry_after = left
    return error
