import asyncio
import json
import random

import pytest

from gateway.pipeline.arrival_order import ArrivalOrder
from gateway.tensors.sequence_search import SLICE_BYTES


def body(sequence=None, key="sequence_id", size=0):
    text = json.dumps({"sequence_id": sequence} if sequence else {})
    return [text.replace("sequence_id", key).rjust(size).encode()]


async def goes_ahead(order, position):
    waiting = asyncio.create_task(order.wait_until_first(position))
    for _ in range(10):
        await asyncio.sleep(0)
    return not waiting.cancel()


@pytest.mark.parametrize("size", [0, 3 * SLICE_BYTES])
@pytest.mark.parametrize(
    ("tenant", "sequence", "waits"),
    [("a", 1, True), ("b", 1, False), ("a", 2, False), ("a", None, False)],
)
async def test_a_step_waits_only_for_what_could_be_of_its_sequence(tenant, sequence, waits, size):
    order = ArrivalOrder()
    unparsed = order.add(tenant, body(sequence, size=size))
    step = order.join("a", 1)
    assert await goes_ahead(order, step) != waits
    order.remove(unparsed)
    assert await goes_ahead(order, step)


async def test_it_waits_neither_for_a_later_body_nor_for_another_sequence_that_waits():
    order = ArrivalOrder()
    order.add("a", body(2))
    assert not await goes_ahead(order, order.join("a", 2))
    own = order.add("a", body(1))
    order.add("a", body(1))
    assert await goes_ahead(order, order.join("a", 1, own))


async def test_a_long_search_lets_other_work_run():
    order = ArrivalOrder()
    order.add("a", body(size=3 * SLICE_BYTES))
    waiting = asyncio.create_task(order.wait_until_first(order.join("a", 1)))
    await asyncio.sleep(0)
    assert not waiting.done()
    await waiting


@pytest.mark.parametrize("seed", range(30))
async def test_steps_keep_their_order_however_parsing_ends(seed):
    order, rng, passed = ArrivalOrder(), random.Random(seed), {1: [], 2: [], 3: []}

    async def pause(most):
        for _ in range(rng.randrange(most)):
            await asyncio.sleep(0)

    async def request(number, sequence):
        unparsed = None
        if rng.random() < 0.5:
            unparsed = order.add(
                "a", body(sequence, rng.choice(["sequence_id", "sequence\\u005fid"]))
            )
            await pause(40)
        position = sequence and order.join("a", sequence, unparsed)
        if unparsed:
            order.remove(unparsed)
        if position:
            await pause(5)
            if rng.random() < 0.9:  # or its caller has left
                await order.wait_until_first(position)
                passed[sequence].append(number)
            position.leave()

    async with asyncio.TaskGroup() as tasks:
        for number in range(100):
            tasks.create_task(request(number, rng.choice([None, *passed])))
            await pause(4)
    assert all(numbers and numbers == sorted(numbers) for numbers in passed.values())
