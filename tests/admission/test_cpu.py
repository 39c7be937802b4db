import asyncio
import contextlib
import threading
import time

import pytest

from gateway.admission.cpu import CpuLoad, Stage
from gateway.errors import Overloaded
from gateway.tensors.offload import require_thread, stop_if_abandoned


def test_lasting_lag_sheds_only_what_cannot_meet_its_deadline():
    cpu = CpuLoad()
    cpu.record_lag(5)
    cpu.refuse_if_hopeless("m", Stage.UPLOAD, left=0.1)  # one stall
    for _ in range(3):
        cpu.record_lag(0.2)
    cpu.refuse_if_hopeless("m", Stage.UPLOAD, left=2)
    with pytest.raises(Overloaded, match="CPU"):
        cpu.refuse_if_hopeless("m", Stage.UPLOAD, left=0.1)


@pytest.mark.parametrize("stage", ["parsing", "decoding", "encoding"])
@pytest.mark.parametrize("work", [10**6, 10**7], ids=["first on the loop", "straight to a thread"])
async def test_a_backlog_counts_and_abandoned_jobs_give_their_threads_back(stage, work):
    def endless():
        require_thread()
        while True:
            threading.Event().wait(0.001)
            stop_if_abandoned()

    with contextlib.closing(CpuLoad()) as cpu:
        executor = getattr(cpu, stage)
        await executor.run(work, time.sleep, 0.01)
        jobs = [asyncio.create_task(executor.run(work, endless)) for _ in range(40)]
        await asyncio.sleep(0)
        cpu.refuse_if_hopeless(
            "m", Stage.UPLOAD, 0.1, 100, 100
        )  # small requests do not wait for it
        with pytest.raises(Overloaded, match="CPU"):
            cpu.refuse_if_hopeless("m", Stage.UPLOAD, 0.1, work, work)
        for job in jobs:
            job.cancel()
        assert await executor.run(work, str, 1) == "1"


MB = 10**6


@pytest.fixture
async def cpu():
    """It has seen a megabyte take 10 ms, on a clock that only its jobs move."""
    now = [0.0]
    with contextlib.closing(CpuLoad(lambda: now[-1])) as cpu:
        await cpu.parsing.run(MB, now.append, 0.01)
        await asyncio.sleep(0)
        yield cpu


def admits(cpu, stage, left, model="m"):
    try:
        cpu.refuse_if_hopeless(model, stage, left, MB)
    except Overloaded:
        return False
    return True


async def test_a_burst_is_refused_before_its_bodies_are_read(cpu):
    admitted = 0
    while admits(cpu, Stage.UPLOAD, 0.5):
        cpu.expect_body(admitted, MB)
        admitted += 1
    assert admitted == 38  # 500 ms, less the margin
    assert admits(cpu, Stage.UPLOAD, 60) and admits(cpu, Stage.PARSE, 0.02)
    cpu.forget_body(0)
    assert admits(cpu, Stage.UPLOAD, 0.5)


async def test_slow_uploads_are_no_backlog(cpu):
    cpu.expect_body("huge", 100 * MB)
    assert admits(cpu, Stage.UPLOAD, 0.1)
    for index in range(100):
        cpu.expect_body(index, MB)
    for _ in range(2):
        assert not admits(cpu, Stage.UPLOAD, 0.1)
        cpu.record_lag(0)
    assert admits(cpu, Stage.UPLOAD, 0.1)


async def test_a_request_is_judged_by_what_is_ahead_of_it_and_by_its_models_time(cpu):
    cpu.record_answer("slow", 0.3)
    assert admits(cpu, Stage.UPLOAD, 0.1, "slow")  # the CPU is idle
    jobs = [asyncio.create_task(cpu.parsing.run(MB, str)) for _ in range(30)]
    await asyncio.sleep(0)
    assert admits(cpu, Stage.UPLOAD, 0.5) and not admits(cpu, Stage.UPLOAD, 0.5, "slow")
    assert admits(cpu, Stage.DECODE, 0.1) and not admits(cpu, Stage.PARSE, 0.1)
    assert not admits(cpu, Stage.DECODE, 0.1, "slow")
    await asyncio.gather(*jobs)
