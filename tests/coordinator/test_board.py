"""The board, its copies, and the supervision of what follows them."""

import asyncio
import errno
import pickle

from hypothesis import given
from hypothesis import strategies as st

from gateway.errors import Overloaded
from gateway.runtime import background
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.board import Board, Table
from gateway.runtime.supervised import failing_loops, failure_counts

ROWS = Table("rows")
EDITS = st.lists(st.tuples(st.integers(0, 4), st.none() | st.integers(0, 2)), max_size=8)


@given(st.lists(st.tuples(EDITS, st.booleans())))
def test_a_copy_follows_changes_and_new_coordinators_alike(rounds):
    board, copy, followed = Board(), Board(), {}

    def follow(changed):
        followed.update({key: copy[ROWS].get(key) for key in changed[ROWS]})

    copy.watch("test", follow, ROWS)
    for edits, reconnects in rounds:
        for key, row in edits:
            board.put(ROWS, key, row)
        changes = board.take_changes()
        copy.replace(board.copy().rows) if reconnects else copy.apply(changes)
        assert copy[ROWS] == board[ROWS]
        assert {key: row for key, row in followed.items() if row is not None} == board[ROWS]


def test_only_what_has_changed_travels():
    board = Board()
    board.put_all(ROWS, dict.fromkeys(range(1000), "well"))
    board.take_changes()
    board.put_all(ROWS, dict.fromkeys(range(999), "well") | {7: "hung"})
    assert board.take_changes() == {"rows": {7: "hung", 999: None}}


def test_a_watcher_that_fails_gets_its_changes_again_and_holds_up_no_other():
    board, outcomes, seen = Board(), [OSError(errno.EMFILE, "no files"), None], []

    def fails_once(changed):
        if error := outcomes.pop(0):
            raise error
        seen.append(set(changed[ROWS]))

    board.watch("test", fails_once, ROWS)
    board.watch("test", lambda changed: seen.append("other"), ROWS)
    board.apply({"rows": {1: "a"}})
    board.apply({})
    assert seen == ["other", {1}]


async def test_a_loop_outlives_any_failure_and_shows_while_it_keeps_failing(monkeypatch, caplog):
    monkeypatch.setattr(background, "_PAUSE_AFTER_FAILURE", 0)
    errors, shown = [ValueError("a bug"), asyncio.CancelledError(), OSError("full"), None], []
    tasks, done = BackgroundTasks(), asyncio.Event()

    async def step():
        shown.append(failing_loops().get("flaky"))
        if not errors:
            done.set()
        elif error := errors.pop(0):
            raise error

    tasks.repeat("flaky", 0.001, step)
    await done.wait()
    await tasks.close()
    assert [each and each.error for each in shown[:5]] == [None, None, None, "OSError: full", None]
    assert failure_counts.pop("flaky") == 3
    assert sum('"flaky" failed' in each.getMessage() for each in caplog.records) == 1


def test_an_error_reaches_a_worker_whole():
    error = Overloaded("busy", reason="queue_time", retry_after=3)
    error.more = {"replicas": [1]}
    received = pickle.loads(pickle.dumps(error))
    assert (type(received), vars(received)) == (Overloaded, vars(error))
