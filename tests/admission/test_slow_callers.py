"""The byte budget against callers that stall, on a clock that the test moves."""

import contextlib
import math

import pytest

from gateway.admission.budget import ByteBudget, ByteClaim
from gateway.admission.priority import Priority
from gateway.admission.replies import ReplyForecast, ReplyForecasts
from gateway.admission.transfers import Transfer
from gateway.config.settings import Limits
from gateway.errors import Overloaded
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import Request, Tensor
from tests.admission.simulation import Simulation
from tests.admission.test_scheduler import cap

KB, MB = 10**3, 10**6
LIMITS = Limits(max_queued_bytes=256 * MB)


class Worker:
    def __init__(self):
        self.budget = ByteBudget()
        self.replies = ReplyForecasts()
        self.sim = Simulation(1000, instances=100)  # it answers nothing while a test runs
        self.dropped = []
        self._watched = contextlib.ExitStack()

    def run(self, seconds):
        for _ in range(round(seconds * 10)):
            self.sim.run(0.1)
            self.budget.transfers.measure(self.sim.now)

    def claim(self, size, model="a", priority=Priority.NORMAL):
        claim = ByteClaim(self.budget, LIMITS)
        claim.assign(model, priority)
        claim.grow(size)
        return claim

    def admits(self, size, **more):
        try:
            self.claim(size, **more).release()
        except Overloaded:
            return False
        return True

    def move(self, claim, rate, done=0, deadline=math.inf, declared=True):
        """The caller sends or reads at `rate` from now on. If it is dropped, that rate is noted."""
        began = self.sim.now

        def moved():
            return done + int(rate * (self.sim.now - began))

        size = claim.total * declared
        transfer = Transfer(claim, moved, lambda: self.dropped.append(rate), size, deadline)
        self._watched.enter_context(self.budget.transfers.watch(transfer))

    def ask(self, forecast, priority=Priority.NORMAL):
        claim = self.claim(100, priority=priority)
        return self.sim.call(60, priority=priority, forecast=forecast, claim=claim)

    def release(self, caller):
        caller.worker.release(caller.permit)

    def read(self, size, rate):
        claim = self.claim(100)
        assert claim.reserve_reply(size)
        claim.release(keep=size)
        self.move(claim, rate)


@pytest.fixture
def worker():
    return Worker()


def sent(asked):
    return [index for index, caller in enumerate(asked) if caller.permit]


@pytest.mark.parametrize("priority", [Priority.HIGH, Priority.NORMAL])
@pytest.mark.parametrize("size", [64 * MB, 8 * MB, 500 * KB, 100 * KB])
def test_smaller_requests_have_room_before_any_upload_has_proved_slow(worker, size, priority):
    with pytest.raises(Overloaded):
        while True:
            worker.claim(size, priority=priority)
    assert worker.admits(size // 16)


def test_that_room_is_bounded(worker):
    for size in (64 * MB, 2 * MB, 100 * KB, 10 * KB):
        with pytest.raises(Overloaded):
            while True:
                worker.claim(size, priority=Priority.HIGH)
    assert 256 * MB < worker.budget.held <= 256 * MB * 9 / 8


@pytest.mark.parametrize(
    "how",
    [
        {"rate": 100 * KB, "deadline": 160},
        {"rate": 100 * KB, "deadline": 3600},
        {"rate": 0, "done": 64 * MB - 1},
        {"rate": 100 * KB, "declared": False},
    ],
    ids=["too slow for its deadline", "long deadline", "stalls near its end", "chunked"],
)
def test_slow_uploads_give_way_to_a_large_one_and_only_as_many_as_it_needs(worker, how):
    for _ in range(3):
        worker.move(worker.claim(64 * MB), **how)
    worker.run(0.5)
    assert not worker.admits(100 * MB)  # too early to tell
    worker.run(5)
    assert not worker.dropped
    assert worker.admits(100 * MB)
    assert len(worker.dropped) == 2


def test_fast_uploads_are_never_dropped(worker):
    for _ in range(3):
        worker.move(worker.claim(64 * MB), 5 * MB)
    worker.run(5)
    assert not worker.admits(64 * MB, priority=Priority.NORMAL) and not worker.dropped


def test_nobody_is_dropped_in_vain(worker):
    worker.claim(170 * MB)
    worker.move(worker.claim(20 * MB), 0)
    worker.move(worker.claim(10 * MB, model="b"), 0)
    worker.run(2)
    assert not worker.admits(30 * MB) and not worker.dropped
    assert worker.admits(20 * MB) and worker.budget.by_model == {"a": 170 * MB, "b": 10 * MB}


def test_low_priority_takes_room_only_from_a_caller_that_will_not_finish(worker):
    for rate in (0, MB, MB):
        worker.move(worker.claim(60 * MB), rate)
    worker.run(2)
    assert not worker.admits(60 * MB, priority=Priority.LOW)
    assert worker.admits(5 * MB, priority=Priority.LOW) and worker.dropped == [0]


def test_where_every_upload_is_slow_the_one_nearest_its_end_finishes(worker):
    oldest = worker.claim(90 * MB)
    worker.move(oldest, 2 * MB)
    for _ in range(20):
        worker.run(2)
        worker.move(worker.claim(90 * MB), 2 * MB)
    assert len(worker.dropped) == 19 and oldest.size


def test_one_reader_cannot_keep_a_models_room_for_hours(worker):
    worker.read(120 * MB, 10 * KB)
    worker.run(2)
    assert worker.ask(ReplyForecast(20 * MB)).permit


def test_a_worker_that_stood_still_blames_nobody(worker):
    worker.move(worker.claim(190 * MB), 0)
    worker.run(0.1)
    worker.sim.now += 30
    worker.run(0.1)
    assert not worker.admits(50 * MB)


def test_replies_wait_for_room_by_priority_and_other_models_go_on(worker):
    large = ReplyForecast(20 * MB)
    asked = [worker.ask(large) for _ in range(8)] + [worker.ask(large, priority=Priority.HIGH)]
    assert sent(asked) == [0, 1, 2, 3, 4, 5]
    assert large.reserve(worker.claim(100, model="b"), 0) and worker.ask(ReplyForecast(KB)).permit
    assert not worker.ask(ReplyForecast(MB)).permit  # it would fit, but must not pass
    asked[6].worker.cancel(asked[6])
    worker.release(asked[0])
    assert sent(asked)[6:] == [8]
    worker.release(asked[1])
    assert asked[7].permit


def test_a_reply_that_finds_no_room_is_refused_before_its_deadline(worker):
    *_, last = [worker.ask(ReplyForecast(100 * MB)) for _ in range(2)]
    worker.run(59)
    assert last.error.reason == "bytes"


def test_a_reply_that_waits_for_room_holds_no_slot_of_max_inflight(worker):
    cap(worker.sim.workers[0], "a", 3)
    assert sent([worker.ask(ReplyForecast(100 * MB)) for _ in range(2)]) == [0]
    worker.run(0.1)
    assert sent([worker.ask(ReplyForecast(KB)) for _ in range(3)]) == [0, 1]


def test_requests_that_fill_the_budget_can_still_be_answered(worker):
    worker.claim(256 * MB)
    assert sent([worker.ask(ReplyForecast(10 * MB)) for _ in range(5)]) == [0, 1, 2]
    assert ReplyForecast(900 * MB).reserve(worker.claim(100, model="b"), 0)


def test_the_slowest_readers_are_dropped_first_and_only_for_a_reply_that_waits(worker):
    for rate in (30 * KB, 2 * MB, 0, 20 * KB, 10 * KB, 40 * KB):
        worker.read(20 * MB, rate)
    worker.run(5)
    assert not worker.dropped
    asked = [worker.ask(ReplyForecast(20 * MB)) for _ in range(4)]
    worker.run(2)
    # The other slow ones hold no more than a quarter of the budget, and will finish.
    assert worker.dropped == [0, 10 * KB] and sent(asked) == [0, 1]


def test_a_reply_that_nobody_expected_takes_its_room_from_stalled_readers(worker):
    for _ in range(6):
        worker.read(20 * MB, 0)
    worker.run(2)
    worker.claim(100).hold_reply(100, 170 * MB)
    assert len(worker.dropped) == 2


def test_a_few_requests_go_first_to_find_the_size(worker):
    unknown = ReplyForecast(math.inf)
    asked = [worker.ask(unknown) for _ in range(50)]
    assert len(sent(asked)) == 4
    worker.release(asked[0])  # it failed
    assert len(sent(asked)) == 5
    unknown.learn(20 * MB)
    worker.run(0.1)
    assert len(sent(asked)) == 7 and worker.budget.replies_by_model["a"] == 120 * MB


def test_a_slow_model_is_not_kept_idle_for_that(worker):
    unknown = ReplyForecast(math.inf)
    asked = [worker.ask(unknown) for _ in range(50)]
    worker.run(1.1)
    assert len(sent(asked)) == 50


def test_a_forecast_starts_from_the_config_rises_at_once_and_falls_slowly(worker):
    def forecast(dims, size=4, binary=True):
        model = Model(str(dims), "1", {}, {"Y": TensorSpec("Y", "FP32", dims, batched=True)})
        request = Request([Tensor("X", "UINT8", (2, size // 2), [bytes(size)])], rows=2)
        return worker.replies.of(model, request, binary)

    assert (forecast((MB,)).size, forecast((MB,), binary=False).size) == (8 * MB, 32 * MB)
    for size in (KB, 20 * MB, KB):
        forecast((-1,)).learn(size)
    assert 15 * MB < forecast((-1,)).size < 20 * MB
    assert forecast((-1,), size=400).size == math.inf
    for _ in range(50):
        forecast((-1,)).learn(KB)
    assert not forecast((-1,)).needs_room
