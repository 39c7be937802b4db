"""Which loaded models have work, and when each was last used: here, by peers, or by others."""

from collections.abc import Collection
from time import monotonic

from gateway.config.live import LiveSettings
from gateway.loading.activity import Activity
from gateway.loading.eviction import Loaded
from gateway.loading.fleet import Fleet
from gateway.loading.ledger import Ledger
from gateway.loading.peers import Row, replica_id
from gateway.loading.use import Uses
from gateway.routing.aliases import by_weight
from gateway.routing.sequence_table import open_sequences
from gateway.runtime.shared_numbers import SharedNumbers
from gateway.triton.discovery import PolledCluster
from gateway.triton.poller import PolledReplica

_STEADY_USE = 0.5  # this recent a call is work; another gateway's probes leave longer gaps
_UNSEEN_WORK_LASTS = 60.0  # while the store is away; Triton counts a call only when it ends


class Work:
    def __init__(
        self,
        settings: LiveSettings,
        cluster: PolledCluster,
        numbers: SharedNumbers,
        ledger: Ledger,
        fleet: Fleet,
    ) -> None:
        self.uses = Uses(numbers)
        self.activity = Activity(numbers, self.uses)
        self._sequences = open_sequences(numbers)
        self._settings, self._cluster, self._ledger, self._fleet = settings, cluster, ledger, fleet
        fleet.add_work = self._add_to

    def find_others(self) -> None:
        """In Triton's counters, as far as the peers have said which of the calls are theirs."""
        self.activity.explain(self._fleet.calls_known_until, self._fleet.peers.calls)

    def loaded(
        self, replica: PolledReplica, names: Collection[str], later: float, cautious: bool
    ) -> list[Loaded]:
        """Others' use counts as if it had been `later` by so many seconds.

        `cautious` is for when the peers cannot be asked: they may be using what was used lately.
        """
        found, steps, now, peers = [], self._ledger.current.steps, monotonic(), self._fleet.peers
        with_work = self._with_work(replica, names)
        for name in names:
            if not (use := self.uses[name]).used_at:
                use.touch()  # it may be a step of an ensemble that is still loading
            used_at, busy = max(use.used_at, peers.used_at(name)), name in with_work
            if peers:  # or a model would leave between two requests, as two gateways compete
                busy |= now < used_at + _STEADY_USE
                busy |= peers.have_work(name) and not self._fleet.away
            if cautious and (last := max(use.others_at, used_at if peers else 0)):
                busy |= now < last + _UNSEEN_WORK_LASTS
            # Neither the statistics nor a peer that is silent show whether sequences have ended.
            unheard = peers.used_at(name) if self._fleet.away else 0
            if last := max(use.others_at, peers.left_work_at(name), unheard):
                model = replica.model(name)
                busy |= now < last + max(model.sequence_idle if model else 0, _STEADY_USE)
            if use.others_at:
                used_at = max(used_at, use.others_at + later)
            own_steps = steps_of(replica, name).union(steps.get(name, ()))
            shared = bool(use.others_at) and now < use.others_at + later
            found.append(Loaded(name, used_at, busy, self.is_kept(name), own_steps, shared))
        return found

    def is_kept(self, name: str) -> bool:
        """`keep_loaded` on an alias keeps its targets."""
        settings = self._settings.current
        aliases = [a for a in settings.aliases if settings.for_model(a).keep_loaded]
        return settings.for_model(name).keep_loaded or self._leads_to(aliases, name)

    def is_required(self, name: str) -> bool:
        required = self._settings.current.health.required_models
        return isinstance(required, list) and self._leads_to(required, name)

    def _leads_to(self, given: list[str], name: str) -> bool:
        aliases = self._settings.current.aliases
        return any(choice.model == name for each in given for choice in by_weight(aliases, each))

    def _with_work(self, replica: PolledReplica, names: Collection[str]) -> set[str]:
        """This gateway's requests and open sequences."""
        stateful = (name for name in names if not (m := replica.model(name)) or m.sequence_slots)
        in_sequence = self._sequences.with_open_sequences(stateful)
        return in_sequence.union(name for name in names if self.uses[name].has_requests)

    def _add_to(self, row: Row) -> None:
        if not self._settings.current.loading.on_demand:
            return
        with_work = {name for name, use in self.uses.items() if use.has_requests}
        for replica in self._cluster.live():
            names = replica.catalog.models
            with_work |= self._with_work(replica, names)
            row.used_at |= {n: at for n in names if (at := self.uses[n].used_at)}
            row.calls[replica_id(replica.address)] = self.activity.own_calls(replica)
        row.used_at |= dict.fromkeys(with_work, row.at)


def steps_of(replica: PolledReplica, name: str) -> set[str]:
    versions = replica.catalog.models.get(name, {}).values()
    return {step for model in versions for step in model.names} - {name}


def ensembles_over(replica: PolledReplica, names: Collection[str]) -> list[str]:
    """The loaded ensembles that need one of these models. Triton unloads them with it."""
    return [each for each in replica.catalog.models if steps_of(replica, each).intersection(names)]
