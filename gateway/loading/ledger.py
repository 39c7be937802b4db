"""What a gateway's workers must agree on about loads. It holds only names that Triton lists."""

import contextlib
import fcntl
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import orjson
import psutil

from gateway.runtime.shared_numbers import Numbers
from gateway.runtime.state_dir import SharedStateDir

_FIRST_BACKOFF, _LONGEST_BACKOFF = 2.0, 60.0


@dataclass(slots=True)
class Entries:
    """No I/O. It is stored as JSON, so a tuple comes back as a list."""

    wanted: dict[str, bool] = field(default_factory=dict)  # whether each is to be loaded
    steps: dict[str, list[str]] = field(default_factory=dict)  # of each ensemble that was loaded
    # The loads under way, the oldest first: the replica, the model, and the worker's pid.
    loading: list[tuple[str, str, int]] = field(default_factory=list)
    # By model and replica: the backoff, when it ends, and the reason.
    failures: dict[str, dict[str, tuple[float, float, str]]] = field(default_factory=dict)
    # By replica and model: whether it should be loaded there, and as of when.
    held: dict[str, dict[str, tuple[bool, float]]] = field(default_factory=dict)

    def note(self, address: str, names: Iterable[str], loaded: bool, as_of: float) -> None:
        """A poll that began before a load or an unload does not undo it."""
        held = self.held.setdefault(address, {})
        held |= {name: (loaded, as_of) for name in names if held.get(name, (0, 0))[1] <= as_of}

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


class Ledger:
    def __init__(self, state_dir: SharedStateDir, numbers: Numbers) -> None:
        self._path = state_dir.path("ledger")
        self._revision = numbers.block(1, "ledger")  # so that reading costs no system call
        self._read_at = 0.0
        self._entries = Entries()

    @property
    def current(self) -> Entries:
        if self._revision[0] != self._read_at:
            with self._locked():
                pass
        return self._entries

    def loading(self, address: str = "") -> list[str]:
        """The models that live workers are loading on this replica, or on any."""
        return [
            name
            for at, name, pid in self.current.loading
            if address in ("", at) and psutil.pid_exists(pid)
        ]

    @contextlib.contextmanager
    def edit(self) -> Iterator[Entries]:
        """Never await inside it, as the other workers' event loops wait for its end."""
        with self._locked() as fd:
            yield self._entries
            os.pwrite(fd, orjson.dumps(self._entries, option=orjson.OPT_APPEND_NEWLINE), 0)
            self._read_at = self._revision[0] = self._read_at + 1

    @contextlib.contextmanager
    def reservation(self, address: str, name: str) -> Iterator[None]:
        """Tells every worker that the model is being loaded on the replica."""
        own = address, name, os.getpid()
        with self.edit() as entries:
            entries.loading = [each for each in entries.loading if psutil.pid_exists(each[2])]
            entries.loading.append(own)
        try:
            yield
        finally:
            with self.edit() as entries:
                del entries.loading[[*map(tuple, entries.loading)].index(own)]

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        with open(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self._read_at = self._revision[0]
            if line := file.readline():
                self._entries = Entries(**orjson.loads(line))
            yield file.fileno()
