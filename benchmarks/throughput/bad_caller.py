"""What a caller who sends only bad input costs the other callers of a merged model."""

import asyncio
import itertools
import json
from collections import Counter

import aiohttp
import uvloop

from benchmarks.measure import met, print_table
from benchmarks.servers import scratch
from benchmarks.throughput.rounds import Side, one_round
from benchmarks.throughput.work import as_json, triton_for
from tests.support.servers import Gateway

GOOD_CONNECTIONS = 32
# Its connections, whether it varies its input, and whether it keeps each connection.
CALLERS = {
    "one connection": (1, False, True),
    "eight connections": (8, False, True),
    "eight connections, ever new input": (8, True, True),
    "eight at once, ever new input and connections": (8, True, False),
}


def bad_caller(options):
    work, rows = as_json("looping", 16), []
    with scratch() as folder, triton_for(folder, "looping") as triton:
        for index, (title, manner) in enumerate(CALLERS.items()):
            with Gateway(
                folder / str(index), triton, models={"looping": {"merge": True}}
            ) as gateway:

                def rate(gateway=gateway):
                    side = Side(work, gateway)
                    return one_round(triton, side, GOOD_CONNECTIONS, options.seconds).rate

                before = rate()
                beside, statuses = uvloop.run(_beside(rate, gateway.url + work.path, *manner))
                share = 2 * beside / (before + rate())
            rows.append([title, f"{beside:.0f}", f"{share:.0%}", met(share >= 0.5), dict(statuses)])
    head = ["The bad caller has", "Others, a second", "Of their rate alone", "Half", "Its statuses"]
    print_table(head, rows, "A caller who sends only bad input to a merged model")


async def _beside(measure, url, connections, varies, keeps):
    """`measure` raises if any other caller gets an error."""
    statuses, numbers = Counter(), itertools.count(1)

    async def call(session):
        while not measuring.done():
            data = [-next(numbers) if varies else -1] * 16
            tensor = {"name": "X", "datatype": "FP32", "shape": [1, 16], "data": data}
            async with session.post(url, data=json.dumps({"inputs": [tensor]})) as response:
                statuses[response.status] += bool(await response.read())

    measuring = asyncio.ensure_future(asyncio.to_thread(measure))
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(force_close=not keeps)
    ) as session:
        await asyncio.gather(*(call(session) for _ in range(connections)))
    return measuring.result(), statuses
