"""What the gateways that share a replica with this one have last said of themselves. No I/O.

Each row holds times on its writer's own clock, so no two clocks need to agree.
"""

import ipaddress
import socket
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

LEASE = 6.0  # a gateway whose row stands still for so long has gone

Calls = tuple[float, float]  # how many have begun, and how many have ended


class Row(BaseModel, allow_inf_nan=False):
    at: float = 0.0
    replicas: list[str] = []
    asked_at: float = 0.0  # its peers answer with a new row
    answers: dict[str, float] = {}  # each peer's `asked_at`
    has_room_lock: bool = False
    loading: list[tuple[str, str]] = []  # replica and model
    draining: list[str] = []  # are to be unloaded, but still have requests here
    unloading: list[str] = []  # for an admin of this gateway's
    used_at: dict[str, float] = {}  # `at`, if the model has work
    calls: dict[str, dict[str, Calls]] = {}  # by replica and model


class _Seen(NamedTuple):
    row: Row
    since: float


def replica_id(address: str) -> str:
    """Each pod's sidecar has the same loopback address, and is another Triton."""
    host = ipaddress.ip_address(address.rpartition(":")[0].strip("[]"))
    return f"{socket.gethostname()}/{address}" if host.is_loopback else address


class Peers:
    """True if there are any."""

    def __init__(self, me: str) -> None:
        self._me = me
        self._all: dict[str, _Seen] = {}
        self._peers: dict[str, _Seen] = {}
        self._left_work: dict[str, float] = {}  # when a peer that has gone last had work for each

    def __bool__(self) -> bool:
        return bool(self._peers)

    def see(self, rows: Mapping[str, Any], replicas: Iterable[str], now: float) -> None:
        own, before, self._all = set(replicas), self._all, {}
        for name in rows.keys() - {self._me}:
            try:
                row = Row.model_validate(rows[name])
            except ValidationError:
                row = Row()  # so that it expires
            if known := before.get(name):  # or a reloaded model's old calls would count as new
                row.calls = {at: known.row.calls.get(at, {}) | c for at, c in row.calls.items()}
            self._all[name] = known if known and known.row.at == row.at else _Seen(row, now)
        peers = {name: each for name, each in self._all.items() if own & set(each.row.replicas)}
        for row, since in (each for name, each in self._peers.items() if name not in peers):
            self._left_work |= {name: since for name, at in row.used_at.items() if at == row.at}
        self._peers = peers

    def keep_only(self, names: Container[str]) -> None:
        self._left_work = {name: at for name, at in self._left_work.items() if name in names}

    def has_replica(self, gateway: str, address: str) -> bool:
        return gateway in self._all and replica_id(address) in self._all[gateway].row.replicas

    def left_work_at(self, name: str) -> float:
        return self._left_work.get(name, 0.0)

    def gone(self, before: float) -> set[str]:
        """The gateways whose rows have not changed since then."""
        return {name for name, each in self._all.items() if each.since < before}

    def questions(self) -> dict[str, float]:
        return {name: each.row.asked_at for name, each in self._peers.items()}

    def have_answered(self, asked_at: float) -> bool:
        return all(row.answers.get(self._me, 0) >= asked_at for row in self._rows())

    def have_room_lock(self) -> bool:
        return any(row.has_room_lock for row in self._rows())

    def being_loaded(self, address: str) -> list[str]:
        found = [each for row in self._rows() for each in row.loading]
        return [name for at, name in found if at == replica_id(address)]

    def are_draining(self, name: str) -> bool:
        return any(name in row.draining for row in self._rows())

    def are_unloading(self, name: str) -> bool:
        return any(name in row.unloading for row in self._rows())

    def have_work(self, name: str) -> bool:
        return any(row.used_at.get(name) == row.at for row in self._rows())

    def used_at(self, name: str) -> float:
        """On this gateway's clock. 0 if none has used it."""
        users = (each for each in self._peers.values() if name in each.row.used_at)
        return max((since - row.at + row.used_at[name] for row, since in users), default=0.0)

    def calls(self, address: str) -> dict[str, Calls]:
        found: dict[str, Calls] = {}
        for row in self._rows():
            for name, (begun, ended) in row.calls.get(replica_id(address), {}).items():
                before = found.get(name, (0, 0))
                found[name] = before[0] + begun, before[1] + ended
        return found

    def _rows(self) -> list[Row]:
        return [each.row for each in self._peers.values()]
