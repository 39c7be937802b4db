import subprocess
import sys

import numpy as np
import pytest

from gateway.admission.max_inflight import MaxInflight
from gateway.runtime.shared_numbers import SharedNumbers, new_table

OTHER_WORKER = """
import sys
from gateway.admission.max_inflight import MaxInflight
from gateway.runtime.shared_numbers import SharedNumbers
cap = MaxInflight(SharedNumbers(int(sys.argv[1])), "a", "m", 3)
for line in sys.stdin:
    print(eval(line), flush=True)
"""


def acquire(cap, times, rank=0, now=10):
    return [cap.acquire(object(), rank, now) for _ in range(times)]


@pytest.fixture
def numbers():
    numbers = SharedNumbers(fd := new_table())
    numbers.fd = fd
    return numbers


@pytest.fixture
def other(numbers):
    """Locks belong to a process, so the second worker has to be one."""
    command = [sys.executable, "-c", OTHER_WORKER, str(numbers.fd)]
    with subprocess.Popen(
        command, stdin=-1, stdout=-1, text=True, pass_fds=[numbers.fd]
    ) as process:

        def ask(expression):
            print(expression, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        ask.process = process
        yield ask


def test_permits_are_shared_and_a_killed_workers_come_back(numbers, other):
    cap = MaxInflight(numbers, "a", "m", 3)
    assert other("cap.acquire('a', 0, 10), cap.acquire('b', 0, 10)") == "(True, True)"
    assert acquire(cap, 2) == [True, False]
    other.process.kill()
    other.process.wait()
    for now in (11, 12):
        assert acquire(cap, 1, now=now) == [False]  # its requests may still be running
    acquire(cap, 1, now=14)
    assert acquire(cap, 3, now=14) == [True, True, False]


def test_the_worker_with_the_older_request_goes_first_unless_it_has_frozen(numbers, other):
    cap = MaxInflight(numbers, "a", "m", 3)
    other("cap.announce(rank=1, queued=7, now=10)")
    assert cap.queued_elsewhere(10) == 7
    assert acquire(cap, 3, rank=2) == [True, True, False]
    assert acquire(cap, 2, rank=2, now=11) == [True, False]


def test_permits_that_are_out_count_against_a_lowered_size(numbers):
    cap = MaxInflight(numbers, "a", "m", 3)
    assert all(cap.acquire(holder, 0, 10) for holder in "abc")
    cap.size = 2
    cap.release("a")
    assert acquire(cap, 1) == [False]
    cap.release("b")
    assert acquire(cap, 2) == [True, False]


def test_numpy_never_searches_flags_that_another_worker_may_be_changing(numbers, monkeypatch):
    """It would write past the end of its result, which is too rare to wait for."""
    is_a_copy, search = [], np.flatnonzero
    monkeypatch.setattr(np, "flatnonzero", lambda a: is_a_copy.append(a.base is None) or search(a))
    assert acquire(MaxInflight(numbers, "a", "m", 1), 2) == [True, False]
    assert is_a_copy == [True, True]
