"""Single rules of health, on a simulated clock."""

import itertools

import pytest

from gateway.health.evidence import Evidence, HealthRules
from gateway.health.probes import Outcome, ProbeHistory, ProbeRecord, ProbeResult
from gateway.health.state import ModelHealth, advance
from gateway.routing.observations import Observations
from tests.health.simulation import Call, Simulation

SUPPLIED = {"m": {"probe": {"inputs": {"X": [1]}}}}


def started(*arguments, **options):
    sim = Simulation(*arguments, **options)
    sim.run(3)
    assert sim.ready()
    return sim


def judged(evidence, seen, rules, now, **more):
    return advance(ModelHealth("m", "1", evidence), evidence.update(seen, rules, now, **more), now)


def hang(sim):
    sim.replicas[0].hung = True
    sim.call(Call(0.01, arrived=sim.now))
    return sim.run(60, until=lambda: sim.health().state == "hung")


class TestHangs:
    def test_work_must_wait_for_the_whole_threshold(self):
        assert 10 <= hang(started()) <= 10.5

    def test_a_queue_that_only_rejects_is_one_and_a_single_rejection_is_none(self):
        def state_after(rejecting_for):
            health, seen = Evidence(1000, answers=True), Observations()
            for now in range(1001, 1013):
                seen.rejected_at = min(now, 1001 + rejecting_for)
                state = judged(health, seen, HealthRules(), now).state
            return state

        assert (state_after(0), state_after(20)) == ("unverified", "hung")

    @pytest.mark.parametrize("accepts", ["anything", "nothing"])
    def test_it_outlasts_the_work_that_showed_it_until_a_probe_is_answered(self, accepts):
        sim = started(accepts=accepts)
        before, replica = sim.health().state, sim.replicas[0]
        hang(sim)
        for call in replica.calls():
            call.direct = not call.order  # as when its worker dies
        sim.run(60)
        assert sim.health().state == "hung"
        replica.hung = False
        sim.run(3)
        assert sim.health().state == before

    def test_without_a_probe_nothing_is_sent_and_callers_return_once_nothing_waits(self):
        sim = started(models={"m": {"probe": "off"}})
        assert hang(sim)
        sim.replicas[0].calls()[0].direct = True
        sim.run(1)
        assert sim.health().state == "unverified" and not sim.samples_sent

    def test_a_model_is_asked_before_it_is_judged_however_long_the_interval(self):
        sim = started(instances=2, health={"probe_interval_ms": 10**7})
        sim.call(Call(100, arrived=sim.now))
        sim.run(101)
        assert not sim.ever_down

    def test_refusals_excuse_a_wait_only_for_as_long_as_an_inference_may_take(self):
        sim = started(instances=2, accepts="nothing")
        sim.call(Call(1000, arrived=sim.now))
        assert sim.run(400, until=lambda: sim.ever_down) == pytest.approx(300, abs=1)

    def test_the_threshold_grows_with_slow_inferences_up_to_a_cap_and_decays(self):
        health, rules = Evidence(0), HealthRules()
        health.saw_progress(0, execution=30)
        assert [health.hung_after(rules, now) for now in (0, 300, 3000)] == [90, 45, 10]
        health.saw_progress(0, execution=1000)
        assert health.hung_after(rules, 0) == 300
        assert health.hung_after(HealthRules(hung_after=2), 0) == 2

    def test_a_model_that_is_always_slow_is_never_forgotten_to_be(self):
        health = Evidence(0)
        health.probes.took(30)
        assert health.hung_after(HealthRules(), 10_000) == 90

    def test_late_statistics_put_the_decision_off(self):
        health, seen = Evidence(1000, answers=True), Observations(waiting_since=1000)
        assert judged(health, seen, HealthRules(), 1014, statistics_age=5).ready
        assert judged(health, seen, HealthRules(), 1016, statistics_age=5).state == "hung"


class TestRestarts:
    def test_one_waits_for_its_threshold_and_for_callers_deadlines(self):
        health, rules = Evidence(0, broken_since=100), HealthRules()
        assert [health.needs_restart(rules, now) for now in (114, 116)] == [False, True]
        health.last_deadline = 150
        assert [health.needs_restart(rules, now) for now in (149, 151)] == [False, True]

    @pytest.mark.parametrize("models", [{}, SUPPLIED], ids=["generated", "supplied"])
    def test_a_probe_that_starts_to_raise_gets_one_and_no_second(self, models):
        sim = started(models=models)
        sim.replicas[0].poisoned = True
        assert sim.run(25, until=lambda: sim.restarts_due)
        sim.restart(cured=False)
        sim.run(120)
        assert sim.restarts_due == {("r0", 1)} and sim.health().state == "failed"
        sim.replicas[0].poisoned = False
        assert sim.run(3, until=sim.ready)

    def test_a_model_that_comes_back_refusing_may_have_changed_and_is_probed_rarely(self):
        sim = started()
        sim.replicas[0].poisoned = True
        sim.restart(cured=False)
        sent = len(sim.samples_sent)
        sim.run(600)
        assert len(sim.samples_sent) - sent < 25 and not sim.ever_down
        sim.replicas[0].poisoned = False
        sim.run(65)
        assert sim.health().cause == "probe_passes"

    def test_a_wrong_output_gets_none(self):
        health = Evidence(0)
        for outcome in Outcome.PASSED, *[Outcome.WRONG_OUTPUT] * 3:
            health.probes.record("supplied", ProbeResult(outcome), True, 1)
        assert judged(health, Observations(), HealthRules(supplied=True), 2).state == "failed"
        assert not health.needs_restart(HealthRules(), 1000)

    def test_a_sample_that_hung_its_model_is_not_sent_again(self):
        sim = Simulation()
        sim.hangs_on = lambda kind, shapes: not shapes
        sim.replicas[0].hung = True
        assert sim.run(30, until=lambda: sim.restarts_due)
        sim.restart()
        sim.run(60)
        assert sim.samples_sent == ["zeros"] and sim.health().cause == "probe_withheld"
        sim.offer(10, 5)
        sim.run(5)
        assert sim.health().state == "healthy" and sim.samples_sent[1] == 'ones {"X":[64]}'

    def test_a_slow_first_probe_is_not_blamed_when_triton_is_stopped_for_another_reason(self):
        sim = Simulation()
        sim.replicas[0].hung = True
        sim.run(5)
        sim.restart()
        sim.run(1)
        assert sim.health().cause == "probe_passes"

    def test_a_sample_that_had_passed_is_sent_again(self):
        sim = started()
        hang(sim)
        sim.restart()
        sim.run(1)
        assert sim.health().cause == "probe_passes"


class TestFailures:
    def test_it_takes_three_failed_probes_in_a_row(self):
        health = Evidence(0)

        def after(*rounds):
            for outcome in rounds:
                health.probes.record("zeros", ProbeResult(outcome), True, 1)
                if outcome is Outcome.PASSED:
                    health.probes.round_passed()
            return judged(health, Observations(), HealthRules(), 2).state

        passed, refused = Outcome.PASSED, Outcome.REFUSED
        assert after(passed, refused, refused, passed, refused, refused) == "healthy"
        assert after(refused) == "failed"
        assert after(passed) == "healthy"

    def test_one_broken_instance_of_two_is_enough_though_callers_are_served(self):
        sim, turns = started(instances=2), itertools.cycle([True, False])
        sim.raises = lambda batch: next(turns)
        sim.offer(20, 30)
        assert sim.run(12, until=lambda: sim.health().state == "failed")
        assert sim.run(18, until=sim.ready) is None and sim.restarts_due

    def test_a_sample_that_passes_only_once_is_not_kept(self):
        sim, seen = Simulation(), {"zeros"}  # its first probe is already running
        sim.raises = lambda batch: (key := batch[0].order.sample) in seen or seen.add(key)
        sim.run(60)
        assert sim.health().state == "unverified" and not sim.ever_down

    def test_a_supplied_probe_must_pass_before_the_model_counts(self):
        sim = Simulation(accepts="nothing", models=SUPPLIED)
        sim.offer(20, 5)
        assert sim.run(5, until=sim.ready) is None
        assert sim.health().state == "failed"

    def test_a_dead_process_is_cleared_only_by_a_long_run_of_good_probes(self):
        sim = started(instances=2)
        for _ in range(10):
            sim.replicas[0].seen.process_gone_at = sim.now
            sim.run(2)
            assert sim.health().state == "failed"
        assert sim.restarts_due
        assert sim.run(10, until=sim.ready) > 1

    def test_a_replica_that_fails_what_passes_on_another_has_failed_but_is_not_restarted(self):
        sim = Simulation(replicas=2, accepts="ones")
        sim.replicas[0].poisoned = True
        sim.run(60)
        assert sim.health().cause == "fails_unlike_peers" and not sim.restarts_due
        sim.replicas[0].poisoned = False
        assert sim.run(3, until=lambda: sim.health().state == "healthy")


class TestSchedule:
    def test_the_samples_are_tried_in_turn_and_refused_ones_are_not_repeated(self):
        sim = started(accepts="nothing")
        sim.offer(10, 60)
        sim.run(120)
        assert sim.samples_sent == ["zeros", "ones", 'zeros {"X":[64]}', 'ones {"X":[64]}']

    def test_a_model_that_completes_work_needs_no_probe(self):
        sim = started()
        sim.offer(50, 20)
        sim.run(1)
        sent = len(sim.samples_sent)
        sim.run(19)
        assert len(sim.samples_sent) == sent
        sim.run(2)
        assert len(sim.samples_sent) == sent + 1

    def test_a_probe_that_is_known_to_pass_pauses_nobody(self):
        sim = started(batch=8)
        pauses = sim.pauses
        assert sim.run(20, until=lambda: sim.pauses != pauses) is None
        assert len(sim.samples_sent) > 5

    def test_the_only_replica_is_not_paused_for_a_search_while_callers_are_in_a_hurry(self):
        sim = started(batch=8, accepts="callers' shapes")
        sim.replicas[0].seen.hurried_at = sim.now + 20
        sim.offer(20, 40)
        pauses = sim.pauses
        assert sim.run(40, until=lambda: sim.pauses != pauses) == pytest.approx(25, abs=0.5)

    def test_pauses_that_callers_outlast_become_rare(self):
        sim = started(instances=64, batch=8, accepts="callers' shapes")
        sim.offer(5, 300, takes=5)
        ticks = []
        sim.run(300, until=lambda: ticks.append(bool(sim.replicas[0].reserved)))
        assert 0 < sum(ticks) < 0.05 * len(ticks)

    def test_the_first_probe_is_sent_on_a_machine_that_has_just_booted(self):
        assert started(health={"probe_interval_ms": 10**9}).samples_sent == ["zeros"] * 2

    def test_one_slow_probe_hardly_puts_off_the_next_and_many_do(self):
        probes = ProbeRecord()
        for seconds in (0.001, 20, 20):
            probes.took(seconds)
        assert probes.cost == 1
        probes.took(3)
        assert probes.cost == 3

    def test_only_a_few_shapes_are_learned(self):
        history = ProbeHistory()
        for length in range(100):
            history.learn(f'{{"X":[{length}]}}')
        assert len(history.samples(["zeros"], [])) == 4
