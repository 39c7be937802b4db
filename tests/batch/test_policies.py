import asyncio
import statistics
from dataclasses import replace

import pytest

from gateway.batch import pacing, sharing
from gateway.batch.progress import status_line
from gateway.batch.retries import LOST, Failure, Next, Retries
from gateway.batch.rows import Row
from gateway.batch.target import Target
from gateway.errors import SHARED_BATCH
from gateway.tensors.model import TensorSpec

MODEL = Target(
    "m", {"X": TensorSpec("X", "FP32", (1,), True)}, {"Y": TensorSpec("Y", "FP32", (2,))}, 8
)
ONCE = replace(MODEL, retry=False)
BUSY, BROKEN = Failure("", "overloaded", 429), Failure("", "model_error", 502)
BUSY_IN_TRITON = replace(BUSY, reached_triton=True)


@pytest.mark.parametrize(
    ("target", "rows", "failure", "steps"),
    [
        (MODEL, 1, BUSY, [Next.WAIT] * 100),
        (MODEL, 8, BUSY, [Next.WAIT, Next.WAIT, Next.HALVE]),
        (MODEL, 8, BROKEN, [Next.HALVE]),
        (MODEL, 1, BROKEN, [Next.REPEAT, Next.REPORT]),
        (MODEL, 1, Failure(SHARED_BATCH, "model_error", 502), [Next.ISOLATE, Next.REPORT]),
        (MODEL, 1, Failure("", LOST), [Next.ISOLATE] * 3 + [Next.REPORT]),
        (MODEL, 1, Failure("", "invalid_request", 400), [Next.REPORT]),
        (MODEL, 8, Failure("", "unauthorized", 401), [Next.STOP]),
        (MODEL, 1, Failure("", "not_found", 404), [Next.WAIT] * 30 + [Next.STOP]),
        (ONCE, 1, BROKEN, [Next.REPORT]),
        (ONCE, 1, Failure("", "replica_lost", 502), [Next.MAY_HAVE_RUN]),
        (ONCE, 1, BUSY_IN_TRITON, [Next.WAIT]),
        (replace(ONCE, runs_in_parts=True), 1, BUSY, [Next.WAIT]),
        (replace(ONCE, runs_in_parts=True), 1, BUSY_IN_TRITON, [Next.MAY_HAVE_RUN]),
    ],
)
def test_what_follows_a_failure(target, rows, failure, steps):
    retries = Retries(target, rows)
    assert [retries.after(failure) for _ in steps] == steps


@pytest.mark.parametrize("capacity", [1, 8, 100, 5000])
def test_the_pace_follows_what_the_model_runs_at_once(capacity):
    pace = pacing.Pace()
    for now in capacity, 4, capacity:
        limits = []
        for _ in range(60_000):
            pace.answered(0.1 * max(pace.limit / now, 1), pace.limit)
            limits.append(pace.limit)
        usual, needed = statistics.median(limits[30_000:]), min(max(now, 2), pacing.MOST)
        assert 0.95 * needed <= usual <= 1.5 * needed


async def test_an_isolated_turn_has_none_beside_it():
    turns = pacing.Turns()
    await turns.take()
    isolated, later = asyncio.create_task(turns.take(True)), asyncio.create_task(turns.take())
    await asyncio.sleep(0)
    assert turns.under_way == 1 and not isolated.done()
    turns.give_back()
    await isolated
    assert turns.under_way == 1 and not later.done()
    turns.give_back()
    await later


def test_rows_share_only_on_the_owners_word():
    assert sharing.rows_per_request(MODEL) == 1
    assert sharing.rows_per_request(replace(MODEL, merged=True)) == 8
    assert sharing.rows_per_request(replace(MODEL, split=True)) > 8
    assert sharing.rows_per_request(replace(ONCE, split=True)) == 1


def test_a_reply_without_a_batch_axis_is_not_shared_out():
    rows = [Row(number, shapes={"X": ()}) for number in (1, 2)]
    assert sharing.answers(rows, {"outputs": {"Y": [1, 2]}}, MODEL) is None
    assert sharing.answers(rows, {"outputs": {"Y": [[1, 2]]}}, MODEL) is None
    assert sharing.answers(rows, {"outputs": {"Y": [[1, 2], [3, 4]]}}, MODEL)[1] == {
        "outputs": {"Y": [3, 4]}
    }


def test_the_status_line():
    line = status_line(2500, 10_000, 3, 100.0, "row")
    assert line == "2,500 of 10,000 rows (25%), 3 failed, 100.0 a second, 0:01:15 left"
