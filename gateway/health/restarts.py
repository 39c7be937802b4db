"""Orders the reload of a broken model, or says why its Triton must restart. No I/O."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from gateway.config.live import LiveSettings
from gateway.health import explain
from gateway.health.cover import Cover
from gateway.health.evidence import HUNG_AFTER_AT_MOST
from gateway.health.healing import Healing, ReloadOrder, working_steps
from gateway.health.snapshot import ReplicaHealth
from gateway.health.state import ModelHealth, State
from gateway.health.tracker import ModelTracker, ReplicaView
from gateway.routing.observations import Observations
from gateway.tensors.model import model_key
from gateway.triton.published import Place


class Restarts:
    def __init__(self, settings: LiveSettings, observations: Mapping[Place, Observations]) -> None:
        self.reloads: list[ReloadOrder] = []  # to be carried out
        self._settings, self._observations = settings, observations
        self._healing: dict[str, tuple[int, Healing]] = {}  # by replica, with its epoch
        self._broken = defaultdict[str, set[ModelTracker]](set)  # by replica

    def follow(self, replicas: Iterable[ReplicaView]) -> dict[str, Healing]:
        """For each replica that is up."""
        before, self._healing = self._healing, {}
        for replica in (each for each in replicas if each.up):
            known = before.get(replica.address)
            same = known and known[0] == replica.epoch
            self._healing[replica.address] = known if known and same else (replica.epoch, Healing())
        for address in self._broken.keys() - self._healing.keys():
            del self._broken[address]
        return {address: healing for address, (_, healing) in self._healing.items()}

    def note(self, tracker: ModelTracker) -> None:
        if tracker.evidence.broken_since is not None:
            self._broken[tracker.replica.address].add(tracker)

    def concerns(self, address: str) -> bool:
        return bool(self._broken.get(address) or self._healing[address][1].reloads)

    def of_models(
        self,
        address: str,
        trackers: dict[str, ModelTracker],
        models: dict[str, ModelHealth],
        may_reload: bool,
        loadable: Container[str],
        now: float,
    ) -> str:
        """Adds to `models` those that are being reloaded: each is sick until it is back."""
        healing = self._healing[address][1]
        in_vain = list(healing.in_vain(models, now))
        for reload in healing.reloads.values():
            if reload.ended_at is None:
                models.setdefault(model_key(reload.sick.name, reload.sick.version), reload.sick)
        unwell = [each for each in trackers.values() if each.evidence.broken_since is not None]
        self._broken[address] = set(unwell)
        broken = [each.health for each in unwell if each.evidence.needs_restart(each.rules, now)]
        if not (broken or in_vain):
            return ""
        cover = Cover(self._settings.current.aliases, [*models.values(), *in_vain], loadable)
        serving, incurable = {each.name for each in models.values() if each.ready}, in_vain
        # A step may be the cause of its ensemble's fault.
        for health in sorted(broken, key=lambda each: bool(each.evidence.steps)):
            # Triton unloads all versions at once, which a bad canary must not cause.
            if healing.busy or (cover.covers(health) and health.name in serving):
                continue
            if may_reload and healing.begin(health, now):
                spared = working_steps(health, models)
                self.reloads.append(ReloadOrder(address, health.name, spared, healing))
            elif health.down:  # callers' errors alone are no ground for a restart
                incurable.append(health)
        for health in incurable:
            if not (cover.covers(health) or _spares_sequences(trackers.values(), health, now)):
                newest = ReplicaHealth(models=models).newest().get(health.name, health)
                label = explain.label(health, newest.version == health.version)
                tried = "; a reload did not cure it" * (health.name in healing.reloads)
                return f"{label} is {health.state}: {explain.reason(health, grows=False)}{tried}"
        return ""

    def of_frozen(self, replica: ReplicaView, now: float) -> str:
        if replica.frozen_since is None:
            return ""
        restart_after = self._settings.current.health.restart_after_ms / 1000
        observations = self._observations.items()
        deadlines = [seen.last_deadline for (at, _), seen in observations if at == replica.address]
        latest = min(max(deadlines, default=0.0), replica.frozen_since + HUNG_AFTER_AT_MOST)
        is_due = now >= max(replica.frozen_since + restart_after, latest)
        return f"Triton is frozen: {replica.problem}" * is_due


def _spares_sequences(trackers: Iterable[ModelTracker], sick: ModelHealth, now: float) -> bool:
    """A restart ends other models' sequences, and a model that looks hung may only be slow."""
    if sick.state != State.HUNG or now > sick.since + HUNG_AFTER_AT_MOST:
        return False
    return any(
        each.evidence.serves and now < each.seen.served_at + each.model.sequence_idle
        for each in trackers
        if each.model.sequence_slots and each.health.ready
    )
