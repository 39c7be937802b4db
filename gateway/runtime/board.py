"""What the coordinator knows, as tables of which every other process has a copy. No I/O.

Only the coordinator writes. The others get the rows that have changed. A new coordinator starts
from one of their copies, so whatever is on the board outlasts any one process.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from gateway.runtime.supervised import Supervised

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

Rows = dict[str, dict[Any, Any]]  # by table and key. In changes, None removes a row


@dataclass(frozen=True)
class Table(Generic[K, V]):
    name: str


@dataclass(frozen=True)
class Value(Generic[V]):
    """A table of one row."""

    name: str
    default: V


class Changed:
    def __init__(self) -> None:
        self.keys: defaultdict[str, set[Any]] = defaultdict(set)

    def __getitem__(self, table: Table[K, Any]) -> Set[K]:
        return self.keys.get(table.name, frozenset())

    def has(self, value: Value[Any]) -> bool:
        return value.name in self.keys


@dataclass(slots=True)
class _Watcher:
    follow: Callable[[Changed], None]
    tables: list[str]
    supervised: Supervised
    unseen: Changed = field(default_factory=Changed)


class Board:
    def __init__(self) -> None:
        self.rows: Rows = defaultdict(dict)
        self.on_write: Callable[[bool], None] = lambda urgent: None
        self._changes: Rows = {}
        self._watchers: list[_Watcher] = []

    def __getitem__(self, table: Table[K, V]) -> Mapping[K, V]:
        return self.rows[table.name]

    def get(self, value: Value[V]) -> V:
        found: V = self.rows[value.name].get("", value.default)
        return found

    def put(self, table: Table[K, V], key: K, row: V | None, urgent: bool = True) -> None:
        """Nobody may change `row` afterwards. One that is not `urgent` waits for others."""
        if self.rows[table.name].get(key) != row:
            self._store(table.name, key, row)
            self._changes.setdefault(table.name, {})[key] = row
            self.on_write(urgent)

    def set(self, value: Value[V], row: V) -> None:
        self.put(Table[str, V](value.name), "", row)

    def put_all(self, table: Table[K, V], rows: Mapping[K, V]) -> None:
        for key in self[table].keys() | rows.keys():
            self.put(table, key, rows.get(key))

    def copy(self) -> "Board":
        """For another thread to read."""
        board = Board()
        board.rows.update({name: rows.copy() for name, rows in self.rows.items()})
        return board

    def take_changes(self) -> Rows:
        changes, self._changes = self._changes, {}
        return changes

    def watch(
        self, name: str, follow: Callable[[Changed], None], *tables: Table[Any, Any] | Value[Any]
    ) -> None:
        """Calls `follow` now and after each change of a copy, in the order of these calls."""
        watcher = _Watcher(follow, [table.name for table in tables], Supervised(name))
        self._watchers.append(watcher)
        self._notify(watcher, self.rows)

    def apply(self, changes: Rows) -> None:
        for name, rows in changes.items():
            for key, row in rows.items():
                self._store(name, key, row)
        for watcher in self._watchers:
            self._notify(watcher, changes)

    def replace(self, whole: Rows) -> None:
        """Applies only what differs, so that a new coordinator disturbs nothing."""
        changes: Rows = {}
        for name in self.rows.keys() | whole.keys():
            old, new = self.rows[name], whole.get(name, {})
            changes[name] = dict.fromkeys(old.keys() - new.keys())
            changes[name] |= {key: row for key, row in new.items() if old.get(key) != row}
        self.apply(changes)

    def _store(self, name: str, key: Hashable, row: object) -> None:
        if row is None:
            self.rows[name].pop(key, None)
        else:
            self.rows[name][key] = row

    def _notify(self, watcher: _Watcher, changes: Rows) -> None:
        """A watcher that fails gets the same changes again."""
        for name in watcher.tables:
            if rows := changes.get(name):
                watcher.unseen.keys[name].update(rows)
        if watcher.unseen.keys:
            with watcher.supervised:
                watcher.follow(watcher.unseen)
                watcher.unseen = Changed()
