"""One model's health, on a simulated clock."""

import pytest

from gateway.health.state import HealthRules, ModelHealth, ProbeStatus, State
from gateway.routing.observations import Observations

START = 1000.0


class Subject:
    def __init__(self, probe_status=ProbeStatus.UNTRIED, **rules):
        self.now = START
        self.rules = HealthRules(**rules)
        self.health = ModelHealth(probe_status, START)
        self.observations = Observations()

    def after(self, seconds, each_tick=lambda: None):
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            each_tick()
            self.health.update(self.observations, self.rules, self.now)
        return self.health.state

    def probe(self, refusal=None, times=1):
        for _ in range(times):
            if refusal:
                self.health.probe_refused(refusal, self.rules)
            else:
                self.health.probe_passed()
                self.observations.succeeded_at = self.now + 0.01
            self.health.probe_took(0.001)
        self.health.probe_began = self.health.probe_ended = self.now
        return self.after(0.1)

    def progress(self, execution=0.0):
        self.health.saw_progress(self.now, execution)

    def wants_probe(self, busy=False, asked_at=0.0):
        return self.health.wants_probe(self.rules, self.now, busy, asked_at)

    def needs_restart(self):
        return self.health.needs_restart(self.rules, self.now)


def healthy(**rules):
    model = Subject(**rules)
    assert model.after(0.1) == State.ABSENT
    assert model.probe() == State.HEALTHY
    return model


def test_an_idle_model_never_hangs():
    assert healthy().after(600) == State.HEALTHY


def test_waiting_work_with_no_progress_is_a_hang_until_something_completes():
    model = healthy()
    model.observations.waiting_since = model.now
    assert model.after(9.8) == State.HEALTHY
    assert model.after(0.4) == State.HUNG
    model.progress()
    assert model.after(0.1) == State.HEALTHY


def test_a_long_queue_that_moves_is_no_hang():
    model = healthy()
    model.observations.waiting_since = model.now
    assert model.after(60, model.progress) == State.HEALTHY


def test_a_queue_that_only_rejects_is_a_hang():
    model = healthy()

    def reject():
        model.observations.rejected_at = model.now
        model.health.saw_failures(model.now)

    assert model.after(10.5, reject) == State.HUNG


def test_one_rejection_is_no_hang():
    model = healthy()
    model.observations.rejected_at = model.now + 0.05
    assert model.after(60) == State.HEALTHY


@pytest.mark.parametrize("refusal", [None, "not a JPEG"])
def test_a_hang_outlasts_the_work_that_showed_it_until_a_probe_is_answered(refusal):
    model = Subject()
    working = model.probe(refusal)
    model.observations.waiting_since = model.now
    assert model.after(11) == State.HUNG
    model.observations = Observations()
    assert model.after(60) == State.HUNG
    assert model.wants_probe()
    assert model.probe(refusal) == working


def test_without_a_probe_callers_are_let_back_in_once_nothing_waits():
    model = Subject(ProbeStatus.OFF)
    model.observations.waiting_since = model.now
    assert model.after(11) == State.HUNG
    assert not model.wants_probe(asked_at=model.now)
    model.observations = Observations()
    assert model.after(0.1) == State.UNVERIFIED


def test_the_threshold_grows_with_slow_inferences_up_to_a_cap_and_decays():
    model = healthy()
    model.progress(execution=30)
    assert model.health.hung_after(model.rules, model.now) == 90
    assert model.health.hung_after(model.rules, model.now + 300) == pytest.approx(45)
    assert model.health.hung_after(model.rules, model.now + 3000) == 10
    model.progress(execution=1000)
    assert model.health.hung_after(model.rules, model.now) == 300
    assert model.health.hung_after(HealthRules(hung_after=2), model.now) == 2


def test_a_restart_waits_for_its_threshold_and_for_callers_deadlines():
    model = healthy()
    model.observations.waiting_since = model.now
    model.after(24.5)
    assert not model.needs_restart()
    model.after(1)
    assert model.needs_restart()
    model.observations.last_deadline = model.now + 30
    model.after(29)
    assert not model.needs_restart()
    model.after(2)
    assert model.needs_restart()


def test_three_failed_probes_running_fail_a_model_but_restart_nothing():
    model = healthy()
    assert model.probe("wrong", times=2) == State.HEALTHY
    model.probe()
    assert model.probe("wrong", times=2) == State.HEALTHY
    assert model.probe("wrong") == State.FAILED
    model.after(600)
    assert not model.needs_restart()
    assert model.probe() == State.HEALTHY


def test_a_supplied_probe_must_pass_before_the_model_counts():
    model = Subject(supplied=True)
    model.observations.succeeded_at = model.now + 0.05
    assert model.probe("wrong", times=2) == State.ABSENT
    assert model.probe("wrong") == State.FAILED


def test_a_dead_process_is_cleared_only_by_a_long_run_of_good_probes():
    model = healthy(instances=2)
    model.observations.process_gone_at = model.now
    assert model.after(0.1) == State.FAILED
    # The live process can answer any number while the dead one is busy failing.
    assert model.probe(times=100) == State.FAILED
    model.health.saw_failures(model.now)
    model.after(20)
    assert model.needs_restart()
    assert model.probe(times=6) == State.FAILED
    model.after(2)
    assert model.probe(times=6) == State.HEALTHY


def test_refused_input_is_sent_again_only_when_requests_fail_and_nothing_runs():
    model = Subject()
    assert model.probe("not a JPEG") == State.UNVERIFIED
    model.health.saw_failures(model.now)
    model.after(600)
    assert not model.wants_probe(asked_at=model.now)
    model.health.saw_failures(model.now, unexplained=True)
    assert model.wants_probe()
    model.probe("not a JPEG")
    model.after(600)
    assert not model.wants_probe()


def test_no_generated_probe_is_sent_while_the_model_completes_work():
    for model in (Subject(), healthy()):
        model.after(10, model.progress)
        assert model.health.ready and not model.wants_probe()
        model.after(1)
        assert model.wants_probe()


def test_two_hangs_running_do_not_put_off_the_next_probe():
    model = healthy()
    model.health.probe_took(20)
    model.health.probe_took(20)
    model.after(10.5)
    assert model.wants_probe()


def test_a_model_that_is_always_slow_is_never_forgotten_to_be():
    model = Subject()
    model.health.probe_took(30)
    assert model.health.hung_after(model.rules, model.now + 10_000) == 90


def test_a_slow_probe_takes_a_small_share_of_the_models_time():
    model = healthy()
    for _ in range(3):
        model.health.probe_took(3)
    model.after(11)
    assert not model.wants_probe(asked_at=model.now)
    model.after(18)
    assert model.wants_probe(asked_at=model.now) and not model.wants_probe()
    model.after(2)
    assert model.wants_probe()


def test_the_first_probe_is_due_on_a_machine_that_has_just_booted():
    model = Subject(interval=10 * START)
    assert model.wants_probe()
    model.probe()
    assert not model.wants_probe()
