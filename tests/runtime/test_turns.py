"""Whose job runs next, and how a long job lets others pass."""

import asyncio
import contextlib
import threading

import pytest

from gateway.runtime.executor import CpuExecutor, job_owner, pause_point
from gateway.runtime.turns import Turns

LARGE = 10**7


async def served(turns, *waiters):
    """The order in which they get the only slot."""
    order = []

    async def wait(name, rank):
        await turns.take(name[0], (rank,))
        order.append(name)
        await asyncio.sleep(0)
        turns.give_back(name[0])

    await asyncio.gather(*(wait(*each) for each in waiters))
    return " ".join(order)


async def test_tenants_take_turns_and_a_rank_orders_only_a_tenants_own_jobs():
    waiters = ("a0", 1), ("a1", 1), ("a2", 1), ("a3", 0), ("b1", 9), ("b2", 9), ("c1", 5)
    assert await served(Turns(1, 1), *waiters) == "a0 a3 b1 c1 a1 b2 a2"


@pytest.mark.parametrize("when", ["waiting", "just before its turn", "just after"])
async def test_a_job_that_leaves_takes_no_slot_with_it(when):
    turns = Turns(1, 1)
    await turns.take("a", ())
    leaving = asyncio.create_task(turns.take("b", ()))
    await asyncio.sleep(0)
    if when != "just after":
        leaving.cancel()
    if when == "waiting":
        await asyncio.wait([leaving])
        assert not turns.has_waiters()
    turns.give_back("a")
    leaving.cancel()
    await asyncio.wait([leaving])
    assert turns.has_room("b") and not turns.has_waiters()


@pytest.fixture
async def start():
    """Starts a job for a tenant. Those that are left are cancelled at the end."""
    tasks = []

    def start(tenant, job, priority=2, work=LARGE):
        token = job_owner.set((tenant, priority))
        tasks.append(asyncio.create_task(start.executor.run(work, job)))
        job_owner.reset(token)
        return asyncio.ensure_future(asyncio.wait_for(tasks[-1], 30))

    with contextlib.closing(CpuExecutor()) as start.executor:
        yield start
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def endless():
    while True:
        threading.Event().wait(0.001)
        pause_point()


def in_steps(count):
    done = []

    def job():
        while len(done) < count:
            threading.Event().wait(0.001)
            done.append(len(done))
            pause_point()
        return done

    return job


async def test_long_jobs_give_way_to_other_tenants_and_to_shorter_or_more_urgent_ones(start):
    for tenant in "aaaabbbb":
        start(tenant, endless)
    steps = list(range(100))
    assert await start("c", in_steps(100), priority=3) == steps
    assert await start("a", in_steps(100), priority=1) == steps
    assert await start("a", in_steps(100), work=LARGE // 2) == steps
    assert await start("a", lambda: "new", work=2 * LARGE) == "new"


async def test_one_tenant_cannot_hold_every_thread_with_jobs_that_never_pause(start):
    release = threading.Event()
    stuck = [start("a", release.wait, priority) for priority in (1, 2, 3, 3)]
    try:
        assert await start("b", lambda: "done") == "done"
    finally:
        release.set()
    await asyncio.gather(*stuck)


async def test_another_tenants_backlog_is_no_reason_to_refuse(start):
    await start("a", in_steps(5))
    for tenant in "ab" * 50:
        start(tenant, endless)
    await asyncio.sleep(0)

    def backlog(*owner):
        job_owner.set(owner)
        return start.executor.backlog(LARGE)

    assert backlog("a", 2) > 20 * backlog("c", 2) > 0
    assert backlog("a", 2) > 20 * backlog("a", 1)
