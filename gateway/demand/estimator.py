"""Divides the work that one worker is offered by what one replica can do. No I/O, and no clock.

A replica's pace is the same for every worker and gateway, so their figures add up.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from gateway.admission.capacity import ReplicaCapacity
from gateway.admission.job import Permit
from gateway.demand.engine_pace import EnginePace, seconds_in
from gateway.demand.offers import WINDOW, Offers, Target
from gateway.demand.pace import Pace, Rules
from gateway.tensors.model import Model
from gateway.triton.catalog import Catalog, Counters

SOME = 0.01  # stands for work whose cost is not known, and asks for one replica
_BACKLOG_ENDS_WITHIN = 120.0
_TRITON_STARTS_WITHIN = 900.0
_COUNTED_WITHIN = 0.1  # Triton counts a call just after it has answered
_MOST_ABSENT = 1024  # versions that are remembered while no replica has them
_NOTHING = Counters()


class Demand:
    def __init__(self, rules: Callable[[Model], Rules]) -> None:
        self.offers = Offers()
        self.newest: dict[str, Model] = {}  # by name, also of models that have left
        self._rules = rules
        self._models: dict[Target, Model] = {}  # those that have left come first
        self._loaded: set[str] = set()
        # By model key and replica. The last replica's outlasts it, for the next start.
        self._paces = defaultdict[str, dict[str, Pace]](dict)
        self._engines = defaultdict[str, dict[str, EnginePace]](dict)
        self._polls: dict[str, tuple[float, Mapping[str, Counters]]] = {}  # each replica's last
        # By replica and model key: when a caller's call last ended there.
        self._called = defaultdict[str, dict[str, tuple[float, ReplicaCapacity]]](dict)
        self._refused: dict[str, float] = {}  # by model key
        self._waking: dict[str, float] = {}  # by name: until when it asks for a first replica

    def follow(self, catalogs: Mapping[str, Catalog]) -> None:
        """Takes the replicas that are up, whenever they or their models have changed."""
        loaded = {(m.name, m.version): m for c in catalogs.values() for m in c.by_key.values()}
        absent = [each for each in self._models.items() if each[0] not in loaded]
        for _, model in absent[:-_MOST_ABSENT]:
            self._paces.pop(model.key, None)
            self._engines.pop(model.key, None)
            self.offers.forget(model.name)
        in_order = sorted(loaded.items(), key=lambda each: int(each[0][1]))
        self._models = dict([*absent[-_MOST_ABSENT:], *in_order])
        self.newest = {model.name: model for model in self._models.values()}
        self._loaded = {name for name, _ in loaded}
        for address in {*self._polls, *self._called} - catalogs.keys():
            self._polls.pop(address, None)
            self._called.pop(address, None)
        for address, catalog in catalogs.items():
            self._polls.setdefault(address, (catalog.counted_at, catalog.counters))
        if loaded:
            self._waking.clear()

    def wake(self, name: str, now: float) -> None:
        """A request has found no Triton. One is asked for until it comes, even if that is late."""
        if not self._loaded:
            self._waking[name] = now + _TRITON_STARTS_WITHIN

    def is_waking(self, now: float) -> bool:
        return any(now < until for until in self._waking.values())

    def refused(self, key: str, now: float) -> None:
        """The model is busy with callers' work, even if none of it is this worker's."""
        self._refused[key] = now

    def call_ended(self, permit: Permit, capacity: ReplicaCapacity, now: float) -> None:
        """For a caller's call, once it is released."""
        model, address = permit.lead.model, permit.address
        self._called[address][model.key] = now, capacity
        if model.decoupled and not model.sequence_slots:
            engines = self._engines[model.key]
            if not capacity.limit.side_by_side:
                engines.pop(address, None)
                return
            if address not in engines:
                self._drop_those_that_left(engines)
                engines[address] = EnginePace()
            engines[address].ended(permit, capacity.streams + permit.streaming, now)

    def polled(self, address: str, catalog: Catalog) -> None:
        """Learns only where callers' work has just ended, since a probe may cost far less."""
        now, counters = catalog.counted_at, catalog.counters
        then, before = self._polls.get(address, (now, counters))
        self._polls[address] = now, counters
        since = then - _COUNTED_WITHIN
        called = {key: each for key, each in self._called[address].items() if each[0] > since}
        self._called[address] = called
        self._refused = {key: at for key, at in self._refused.items() if at > since}
        models = filter(None, map(catalog.by_key.get, called.keys() | self._refused.keys()))
        for key in {step for model in models for step in model.steps or [model.key]}:
            counted = counters.get(key, _NOTHING).since(before.get(key, _NOTHING))
            if counted.batches > 0 and (model := catalog.by_key.get(key)):
                self._pace(address, model).add(counted, now)
        for key, (_, capacity) in called.items():
            if engine := self._engines.get(key, {}).get(address):
                engine.polled(capacity.granted, counters.get(key, _NOTHING).finished, now)

    def wanted(self, now: float) -> dict[str, float]:
        """By the model's name, or "" for those that no Triton has been seen to have."""
        # With no series at all, an autoscaler could not tell an idle gateway from a broken one.
        found = defaultdict[str, float](float, dict.fromkeys(self._loaded or [""], 0.0))
        recent, unended = self.offers.recent(now), self.offers.open()
        for target in recent.keys() | unended.keys():
            found[target[0]] += self._replicas(
                target, recent.get(target, {}), unended.get(target, {})
            )
        self._waking = {name: until for name, until in self._waking.items() if now < until}
        for name in self._waking:
            found[name] = max(found[name], SOME)
        return dict(found)

    def _replicas(
        self, target: Target, recent: Mapping[int, float], unended: Mapping[int, float]
    ) -> float:
        if not (model := self._models.get(target) or self.newest.get(target[0])):
            return SOME
        rules = self._rules(model)
        seconds = {rows: self._seconds(model, rows, rules) for rows in {*recent, *unended}}
        if not any(seconds.values()):
            return SOME

        def replicas(requests: Mapping[int, float], within: float) -> float:
            return sum(count * seconds[rows] for rows, count in requests.items()) / within

        def calls(requests: Mapping[int, float]) -> float:
            return sum(n * math.ceil(rows / (model.max_batch or 1)) for rows, n in requests.items())

        # A backlog has been counted as it came. It counts again only if it outlasts its load.
        wanted = max(replicas(recent, WINDOW), replicas(unended, _BACKLOG_ENDS_WITHIN))
        return min(wanted, max(calls(recent), calls(unended)))  # one call cannot use two replicas

    def _seconds(self, model: Model, rows: int, rules: Rules) -> float:
        """Of one replica's time. An ensemble's steps run side by side, so the slowest counts."""

        def at(pace: Pace) -> float:
            return pace.seconds(rows if model.max_batch else pace.rows_per_call, rules)

        steps = [self._paces.get(key, {}).values() for key in model.steps or [model.key]]
        in_engines = seconds_in(self._engines.get(model.key, {}).values(), rules)
        return max(in_engines, *[_on_average(map(at, paces)) for paces in steps])

    def _pace(self, address: str, model: Model) -> Pace:
        paces = self._paces[model.key]
        if not (pace := paces.get(address)) or pace.model != model:
            like = next(iter(paces.values()), None)
            pace = paces[address] = Pace(model, like.by_rows) if like else Pace(model)
        self._drop_those_that_left(paces)
        return pace

    def _drop_those_that_left(self, by_replica: dict[str, Pace] | dict[str, EnginePace]) -> None:
        for address in by_replica.keys() - self._polls.keys():
            del by_replica[address]


def _on_average(seconds: Iterable[float]) -> float:
    """The seconds on a replica that has their mean rate. 0 if none is known."""
    known = [each for each in seconds if each]
    return statistics.harmonic_mean(known) if known else 0.0
