"""Large requests to the `signs` model, each checked against its own input."""

import asyncio
import io

import aiohttp
import numpy as np

from tests.support.client import arrays, binary_outputs, fp32_request

MEGABYTE = 250_000  # floats


def noise(seed, count=MEGABYTE):
    rng = np.random.default_rng(seed)
    return rng.random(count, np.float32) - np.float32(rng.uniform(0.45, 0.55))


def split(gateway, x, reply=None):
    outputs = arrays(reply or gateway.http.post("/v2/models/signs/infer", **fp32_request(x)))
    assert outputs["ABOVE"].tobytes() == x[x > 0].tobytes()
    assert outputs["REST"].tobytes() == x[x <= 0].tobytes()


async def split_many(url, clients, requests, count=MEGABYTE):
    base, seeds = noise(0, count), iter(range(requests))

    async def client(session):
        for seed in seeds:
            x = np.roll(base, seed) + np.float32(seed / requests / 10)
            request = fp32_request(x)
            headers = request["headers"]
            async with session.post(
                f"{url}/v2/models/signs/infer", data=io.BytesIO(request["content"]), headers=headers
            ) as reply:
                assert reply.status == 200, await reply.text()
                outputs = binary_outputs(reply.headers, await reply.read())
            assert outputs["ABOVE"][2] == np.compress(x > 0, x).tobytes()
            assert outputs["REST"][2] == np.compress(x <= 0, x).tobytes()

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
