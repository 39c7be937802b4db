"""Offers a gRPC port ten times what its model can serve, and counts the answers in time."""

import asyncio
import random
from collections import Counter
from time import monotonic

import grpc
import uvloop

from benchmarks.overload.score import WARM_UP
from benchmarks.overload.testbed import DEADLINE
from tests.support.grpc_calls import OPTIONS, SERVICE, floats


def goodput(server, model, rate, seconds):
    """Answers a second that met their deadline, and how many calls ended with each status."""
    return uvloop.run(_offer(server.address, floats(model.name, [[1]]), rate, seconds))


async def _offer(address, message, rate, seconds):
    data, rng, statuses, good = message.SerializeToString(), random.Random(0), Counter(), []

    async def ask(due):
        """Its time runs from when it was due, so a late generator cannot flatter the result."""
        try:
            await call(data, timeout=max(due + DEADLINE - monotonic(), 0.001))
        except grpc.aio.AioRpcError as error:
            statuses[error.code().name] += 1
        else:
            statuses["OK"] += 1
            if monotonic() <= due + DEADLINE:
                good.append(monotonic() - began)

    async with grpc.aio.insecure_channel(address, OPTIONS) as channel:
        call = channel.unary_unary(f"{SERVICE}/ModelInfer")
        await channel.channel_ready()
        due = began = monotonic()
        async with asyncio.TaskGroup() as calls:
            while (due := due + rng.expovariate(rate)) < began + seconds:
                if (pause := due - monotonic()) > 0.001:
                    await asyncio.sleep(pause)
                calls.create_task(ask(due))
    return sum(WARM_UP <= at < seconds for at in good) / (seconds - WARM_UP), statuses
