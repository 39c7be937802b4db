"""A store in Redis or Valkey: one key for each document."""

import asyncio
from typing import Any

from gateway.errors import SetupError
from gateway.store.backend import StoreAway

PREFIX = "triton-gateway:"
_TIMEOUT = 1.0
# The DEL changes nothing, but a replica refuses it. What a replica holds may be old.
_GET = """
redis.call('DEL', KEYS[2])
local time = redis.call('TIME')
return {redis.call('GET', KEYS[1]) or '', time[1], time[2]}
"""
_SWAP = """
local found = redis.call('GET', KEYS[1]) or ''
if found == ARGV[1] then redis.call('SET', KEYS[1], ARGV[2]) return 1 end
return 0
"""


def check_redis_url(setting: str, url: str) -> None:
    try:
        import redis.asyncio as redis
    except ImportError:
        raise SetupError(
            f"{setting} needs the `redis` extra: `pip install '.[redis]'` in a clone"
        ) from None
    try:
        pool: Any = redis.ConnectionPool.from_url(url)
        pool.make_connection()  # this checks the URL's options, and connects to nothing
    except (ValueError, TypeError, redis.RedisError):
        raise SetupError(f"bad setting {setting}: redis-py refuses what follows ?") from None


class Redis:
    def __init__(self, url: str) -> None:
        import redis.asyncio as redis

        self.url = url
        self._client: Any = redis.Redis.from_url(url)
        self._errors = redis.RedisError, OSError, ValueError, TypeError
        self._turn = asyncio.Lock()  # one connection, so that none is left on an old primary

    async def run(self, script: str, keys: list[str], *arguments: object) -> Any:
        async with self._turn:
            try:
                async with asyncio.timeout(_TIMEOUT):
                    keys = [PREFIX + key for key in keys]
                    return await self._client.eval(script, len(keys), *keys, *arguments)
            except self._errors as error:
                # After a failover, only a new connection finds where the address now leads.
                await self.close()
                raise StoreAway(str(error) or "no answer") from None

    async def close(self) -> None:
        await self._client.connection_pool.disconnect()


class RedisBackend:
    def __init__(self, url: str) -> None:
        self._redis = Redis(url)

    async def get(self, name: str) -> tuple[bytes, float]:
        data, seconds, micros = await self._redis.run(_GET, [f"store:{name}", "store:"])
        return data, int(seconds) + int(micros) / 1e6

    async def swap(self, name: str, old: bytes, new: bytes, durable: bool) -> bool:
        """The server's own settings say how durable it is."""
        return bool(await self._redis.run(_SWAP, [f"store:{name}"], old, new))

    async def close(self) -> None:
        await self._redis.close()

    def describe(self, name: str) -> str:
        return f"the key {PREFIX}store:{name}"
