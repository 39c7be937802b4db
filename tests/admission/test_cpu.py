import asyncio
import contextlib
import threading
import time

import pytest

from gateway.admission.cpu import CpuLoad
from gateway.errors import Overloaded
from gateway.tensors.offload import require_thread, stop_if_abandoned


def test_lasting_lag_sheds_only_what_cannot_meet_its_deadline():
    cpu = CpuLoad()
    cpu.record_lag(5)
    cpu.refuse_if_hopeless(left=0.1)  # one stall
    for _ in range(3):
        cpu.record_lag(0.2)
    cpu.refuse_if_hopeless(left=2)
    with pytest.raises(Overloaded, match="CPU"):
        cpu.refuse_if_hopeless(left=0.1)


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
        cpu.refuse_if_hopeless(0.1, 100, 100)  # small requests do not wait for it
        with pytest.raises(Overloaded, match="CPU"):
            cpu.refuse_if_hopeless(0.1, work, work)
        for job in jobs:
            job.cancel()
        assert await executor.run(work, str, 1) == "1"
