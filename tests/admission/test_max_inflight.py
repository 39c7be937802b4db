import subprocess
import sys

import pytest

from gateway.admission.max_inflight import MaxInflight

OTHER_WORKER = """
import sys
from gateway.admission.max_inflight import MaxInflight
cap = MaxInflight(sys.argv[1], 3, lambda: 10.0)
for line in sys.stdin:
    print(eval(line), flush=True)
"""


class Clock:
    now = 10.0

    def __call__(self):
        return self.now


@pytest.fixture
def other(tmp_path):
    """Locks belong to a process, so the second worker has to be one."""
    command = [sys.executable, "-c", OTHER_WORKER, tmp_path / "cap"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as process:

        def ask(expression):
            print(expression, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        ask.process = process
        yield ask


def test_permits_are_shared_and_a_killed_workers_come_back(tmp_path, other):
    clock = Clock()
    cap = MaxInflight(tmp_path / "cap", 3, clock)
    assert other("cap.acquire(0), cap.acquire(0)") == "(0, 1)"
    assert [cap.acquire(0), cap.acquire(0)] == [2, None]
    other.process.kill()
    other.process.wait()
    for clock.now in (11, 12):
        assert cap.acquire(0) is None  # its requests may still be running
    clock.now = 14
    cap.acquire(0)
    assert [cap.acquire(0), cap.acquire(0), cap.acquire(0)] == [0, 1, None]


def test_the_worker_with_the_older_request_goes_first_unless_it_has_frozen(tmp_path, other):
    clock = Clock()
    cap = MaxInflight(tmp_path / "cap", 3, clock)
    other("cap.announce(rank=1, queued=7)")
    assert cap.queued_elsewhere() == 7
    assert [cap.acquire(rank=2) for _ in range(3)] == [0, 1, None]
    clock.now += 1
    assert cap.acquire(rank=2) == 2
