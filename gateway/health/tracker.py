"""Follows one version of a model on one replica, from Triton's counters and its probes. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from gateway.health import harm, samples
from gateway.health.evidence import HUNG_AFTER_AT_MOST, Evidence, HealthRules
from gateway.health.probe_order import ProbeOrder
from gateway.health.probes import (
    SUPPLIED,
    Outcome,
    ProbeHistory,
    ProbeResult,
    ProbeStatus,
)
from gateway.health.shapes import guessed_shapes
from gateway.health.state import Cause, ModelHealth, State, advance
from gateway.routing.observations import Observations
from gateway.tensors.model import Model, Timing
from gateway.triton.catalog import Catalog, Counters

_BACKLOG = 1.0  # seconds of queue at a step that explain its ensemble's wait
_COUNTED_WITHIN = 1.0  # how long after a probe the counters may first show it
_ACCEPTED_ONLY = 0.1  # a decoupled model that is done with a request this soon has only queued it
_USUAL_STATISTICS_AGE = 1.5
_MAX_STATISTICS_AGE = 30.0
_RELOAD_WAITS_AT_MOST = 60.0  # for callers' deadlines, however long those are


class ReplicaView(Protocol):
    """What health reads of a replica."""

    address: str
    catalog: Catalog
    up: bool
    problem: str
    epoch: int
    polled_at: float
    frozen_since: float | None


@dataclass(eq=False, slots=True)
class ModelTracker:
    """Lasts for one load of the model, in one run of Triton."""

    replica: ReplicaView
    model: Model
    rules: HealthRules
    health: ModelHealth  # `update` alone replaces it
    history: ProbeHistory
    seen: Observations = field(default_factory=Observations)
    everywhere: list["ModelTracker"] = field(default_factory=list)  # on all replicas
    running: ProbeOrder | None = None
    _round_began: float = 0.0
    _round_left: int = 0
    _round_is_random: bool = False
    evidence: Evidence = field(init=False)
    kinds: list[str] = field(init=False)
    guesses: list[str] = field(init=False)  # of shapes
    _epoch: int = field(init=False)
    had_served: bool = field(init=False)  # some client, before the gateway saw it
    _counters: dict[str, Counters] = field(init=False)  # its own, and those of its steps
    _counted_at: float = field(init=False)
    _at_first_refusal: Counters | None = None
    _probes_sent: int = 0

    def __post_init__(self) -> None:
        self.evidence, self.kinds = self.health.evidence.copy(), samples.kinds_for(self.model)
        self.guesses = guessed_shapes(self.model)
        self._epoch = self.replica.epoch
        self._take_counters()
        self.had_served = self._counters[self.model.key].requests > 0

    def peers(self) -> Iterator["ModelTracker"]:
        return (each for each in self.everywhere if each is not self)

    def same_triton(self, replica: ReplicaView) -> bool:
        return replica is self.replica and replica.epoch == self._epoch

    def reloaded(self, model: Model) -> bool:
        counters, key = self.replica.catalog.counters, model.key
        changed = model is not self.model and model != self.model
        return changed or counters[key].restarted_since(self._counters[key])

    @property
    def serves_others(self) -> bool:
        """Since it first refused a probe. Our own errors may be counted as successes."""
        counted = self._counters[self.model.key]
        change = counted.since(self._at_first_refusal or counted)
        return change.finished > max(change.failures, self.seen.failed + self._probes_sent)

    @property
    def known_sample(self) -> str:
        """The one that should pass here, if there is one."""
        return SUPPLIED if self.rules.supplied else self.evidence.probes.sample

    @property
    def peers_sample(self) -> str:
        """One that should pass here, because it passes on another replica or used to pass."""
        if self.evidence.probes.unlike_its_peers or self.evidence.step or self.rules.supplied_input:
            return ""
        alike = [
            peer.evidence.probes for peer in self.peers() if peer.model.inputs == self.model.inputs
        ]
        passing = (probes.sample for probes in alike if probes.confirmed)
        return next((sample for sample in passing if sample != SUPPLIED), self.history.broken_on)

    def untried_sample(self, likely_kind: str = "") -> str:
        refused = self.evidence.probes.refused
        if self.rules.supplied_input:
            return "" if SUPPLIED in refused else SUPPLIED
        return next((each for each in self.samples(likely_kind) if each not in refused), "")

    def samples(self, likely_kind: str = "") -> list[str]:
        return self.history.samples(self.kinds, self.guesses, likely_kind)

    def update(self, ensemble_serves: bool, deadline: float, may_reload: bool, now: float) -> None:
        """`ensemble_serves`: an ensemble that has this model as a step is well.

        `deadline` is the latest of the requests that may be waiting for it.
        """
        seen, evidence, probes = self.seen, self.evidence, self.evidence.probes
        if not self.known_sample:
            self.history.learn(seen.shapes)
            if probes.failures and not self.peers_sample:
                probes.failures, probes.last_ok = 0, True
        probes.status = self._probe_status()
        if self._counted_at != self.replica.catalog.counted_at:
            self._read_counters(now)
        if evidence.step:
            evidence.serves = ensemble_serves and evidence.answers
        age = min(max(now - self.replica.polled_at - _USUAL_STATISTICS_AGE, 0), _MAX_STATISTICS_AGE)
        harm.note_callers_errors(self)
        # A first probe that hangs gets no more time, since it shows that nothing was cured.
        if seen.inside or probes.ended:
            evidence.was_silent(self.history.healed_after, self.history.healed_at, now)
        health = advance(self.health, evidence.update(seen, self.rules, now, age), now)

        if health.cause == Cause.PROBE_FAILS and probes.sample in self.history.passed:
            self.history.broken_on = probes.sample
        evidence.late &= health.state == State.ABSENT
        to_be_probed = probes.status in (ProbeStatus.UNTRIED, ProbeStatus.ACCEPTED)
        evidence.warm |= evidence.serves or health.down or not to_be_probed
        if health.down or evidence.was_hung:
            # A reload lets the requests inside finish. A first probe may be loading weights.
            gentle = may_reload and (probes.ended or evidence.serves)
            patience = _RELOAD_WAITS_AT_MOST if gentle else HUNG_AFTER_AT_MOST
            latest = (evidence.broken_since or health.since) + patience
            evidence.last_deadline = min(deadline, latest)
            if evidence.was_hung and evidence.needs_restart(self.rules, now):
                self._is_to_be_healed(now)
        shown = self.health.evidence
        unchanged = evidence == shown and not evidence.step  # healing reads a step's progress
        self.health = health if unchanged else health._replace(evidence=evidence.copy())

    def count_quietly(self, now: float) -> bool:
        """For a model that is well. False if its new counters need a full `update`."""
        key, evidence = self.model.key, self.evidence
        settled = evidence.probes.confirmed and evidence.answers and not evidence.step
        if (
            not settled
            or self.replica.catalog.counters[key].failures != self._counters[key].failures
        ):
            return False
        self._read_counters(now)
        return True

    def _take_counters(self) -> dict[str, Counters]:
        catalog, keys = self.replica.catalog, (self.model.key, *self.model.steps)
        self._counters = {key: catalog.counters[key] for key in keys if key in catalog.counters}
        self._counted_at = catalog.counted_at
        return self._counters

    def _probe_status(self) -> ProbeStatus:
        if self.rules.off:
            return ProbeStatus.OFF
        if self.evidence.probes.sample:
            return ProbeStatus.ACCEPTED
        if self.rules.supplied:
            return ProbeStatus.UNTRIED
        if not self.untried_sample():
            harmful = self.history.harmful and not self.evidence.probes.reaches_model
            withheld = harmful or self.history.tripped
            return ProbeStatus.WITHHELD if withheld else ProbeStatus.REFUSED
        return ProbeStatus.INDIRECT if self.evidence.step else ProbeStatus.UNTRIED

    def _read_counters(self, now: float) -> None:
        evidence, model, catalog = self.evidence, self.model, self.replica.catalog
        earlier, counters = self._counters, self._take_counters()
        if evidence.probes.refused and not self._at_first_refusal:
            self._at_first_refusal = counters[model.key]

        def executions(key: str) -> int:
            known = key in counters and key in earlier
            return counters[key].executions - earlier[key].executions if known else 0

        steps = [catalog.timings[step] for step in model.steps if step in catalog.timings]
        ran = executions(model.key)
        if model.cached and not all(map(executions, model.steps)):
            ran = 0  # the cache has answered for one of its steps
        change, timing = counters[model.key].since(earlier[model.key]), catalog.timing(model)
        if change.failures:
            evidence.saw_failures(now, unexplained=not (ran or steps or self._probed(now)))
            self._count_failures(change.failure_ns / change.failures / 1e9, now)
        if ran or evidence.progress_at > now - _COUNTED_WITHIN:
            self._end_silence(bool(timing and timing.queue > _BACKLOG), counted=bool(ran), now=now)
        if ran:
            self._count(ran, timing or Timing(0.0, 0.0), now)
        elif any(step.queue > _BACKLOG for step in steps):
            evidence.saw_progress(now)

    def _count_failures(self, seconds_inside: float, now: float) -> None:
        """A failed batch is no execution to most backends, and nor is a timeout in a hung model's
        queue. Only the first kind goes on ending requests that came before our oldest.
        """
        since = self.seen.waiting_since
        if since and self.evidence.rejected_since is None and seconds_inside > 0.8 * (now - since):
            self.evidence.drained_at = now

    def _end_silence(self, queued: bool, counted: bool, now: float) -> None:
        """A probe that ran for long has hung. One that `queued` was behind someone's slow call."""
        evidence = self.evidence
        if evidence.callers_waited or queued:
            evidence.was_silent(evidence.silence, now, now)
        if evidence.callers_waited or counted:
            evidence.silence, evidence.callers_waited = 0.0, False

    def _probed(self, now: float) -> bool:
        return self.running is not None or now - self.evidence.probes.ended < _COUNTED_WITHIN

    def _count(self, executions: int, timing: Timing, now: float) -> None:
        evidence, probes = self.evidence, self.evidence.probes
        own = self.rules.probes_in_a_round + 1 + len(probes.refused)
        only_probes = self._probed(now) and executions <= own
        evidence.warm |= not self._probed(now)
        only_accepted = self.model.decoupled and timing.queue + timing.execution < _ACCEPTED_ONLY
        if only_accepted and (self.seen.inside or only_probes):
            return  # the requests are ours, so their responses will show the progress
        if only_probes and not probes.sample and probes.refused and evidence.answers:
            return  # they were refusals, which count for less than progress
        # A probe that is usually quick, and was slow, has hung. That must not raise the threshold.
        hung_probe = only_probes and probes.passes > self.rules.probes_in_a_round + 1
        evidence.saw_progress(now, 0.0 if hung_probe else timing.execution)

    def start_round(self, order: ProbeOrder) -> ProbeOrder:
        """A round has one probe for each instance, or more after a process has died."""
        rules = self.rules
        self._round_began, self.running = order.sent_at, order
        self._round_left, self._round_is_random = rules.probes_in_a_round, order.random_integers
        if self.evidence.process_gone:
            self._round_left = rules.probes_to_clear
        elif not (self.evidence.probes.confirmed or rules.shares_steps):
            # A model may refuse any input the second time that it sees it.
            self._round_left = max(self._round_left, 2)
        return order

    def probe_ended(self, order: ProbeOrder, result: ProbeResult, now: float) -> ProbeOrder | None:
        """Returns the next probe of the round, if there is one."""
        evidence, probes, outcome = self.evidence, self.evidence.probes, result.outcome
        if outcome in (Outcome.CROWDED, Outcome.UNKNOWN):
            self.running = None
            return None
        passes_before, self._probes_sent = probes.passes, self._probes_sent + 1
        if outcome is Outcome.SHARED:
            self._no_verdict(order, now)
            return None
        if outcome is Outcome.REFUSED:
            harm.note_refusal(order, result, self._round_is_random and not order.random_integers)
        # An ensemble's refusal says nothing about the steps after the one that refused.
        alive = outcome is Outcome.REFUSED and not self.model.steps
        if alive:
            probes.refused_at = now
        # The response cache answers for a hung or dead model too, so its answer clears neither.
        answered = outcome in (Outcome.PASSED, Outcome.WRONG_OUTPUT)
        from_cache = answered and not self._round_is_random and self._cacheable(order.sample)
        if outcome is Outcome.REFUSED or (answered and not from_cache):
            evidence.saw_an_answer()
            evidence.sticky_fault &= not answered
        if outcome in (Outcome.CRASHED, Outcome.LOST):
            harm.note_loss(order, outcome, now)
        random = self._round_is_random and evidence.process_gone
        following = replace(order, sent_at=now, random_integers=random)
        if order.random_integers:
            self.history.random_integers_passed |= outcome is Outcome.PASSED
            if outcome in (Outcome.REFUSED, Outcome.REJECTED):
                # Triton caches no error, so the model is alive. The plain sample checks it.
                probes.refuses_random_integers = True
                self.running = replace(following, random_integers=False)
                return self.running

        trusted = probes.confirmed or self.rules.supplied or order.sample == self.peers_sample
        should_pass = trusted and self._should_pass(order.sample)
        if not trusted and outcome is not Outcome.PASSED:
            probes.sample = ""  # to have passed once is not enough
        probes.record(order.sample, result, should_pass, now)
        if alive and not should_pass:
            probes.reaches_model, probes.passes = order.sample, probes.passes + 1
        if from_cache and evidence.process_gone:
            probes.passes = 0

        self._round_left -= 1
        repeatable = probes.sample or evidence.process_gone
        if self._round_left and repeatable and probes.passes > passes_before:
            self.running = following
            return following
        if outcome is Outcome.PASSED:
            probes.round_passed()
            if order.sample != SUPPLIED:
                self.history.record_pass(order.sample)
        self.running, probes.began, probes.ended = None, self._round_began, now
        evidence.warm |= bool(self.known_sample)
        return None

    def _should_pass(self, sample: str) -> bool:
        return sample == self.known_sample or self.peers_sample == sample

    def _no_verdict(self, order: ProbeOrder, now: float) -> None:
        """The next probe goes in with this gateway's callers held back."""
        probes = self.evidence.probes
        if order.sample == self.known_sample and not probes.failures:
            probes.failures, probes.raises = 1, True
        self.evidence.answers = self.evidence.warm = True
        probes.last_answered = False
        self.running, probes.began, probes.ended = None, self._round_began, now

    def _is_to_be_healed(self, now: float) -> None:
        """Its successor gets more time, and not the new sample that it may be hanging on."""
        self.history.healed_after, self.history.healed_at = self.evidence.silence, now
        if self.running:
            harm.note_loss(self.running, Outcome.LOST, now)

    def _cacheable(self, sample: str) -> bool:
        """Whether the sample is the same each time, for a model with a response cache."""
        same = sample == SUPPLIED or samples.needs_random_integers(self.model, sample)
        return self.model.cached and same
