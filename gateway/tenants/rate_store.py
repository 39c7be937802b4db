"""Makes rates hold over all gateways, through Redis or Valkey.

Requests take tokens from the gateway's own bucket, and never wait for the store. Twenty times a
second, a worker takes the tokens that it has spent from the store's bucket, and lowers its own to
match. Gateways can overdraw between two such calls, and then pay that back.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

from gateway.config.live import LiveSettings
from gateway.store.backend import StoreAway
from gateway.store.redis import Redis
from gateway.telemetry.logs import log
from gateway.tenants.rates import Rates

_EVERY = 0.05
_IDLE_EVERY = 1.0  # with nothing spent, a call only shows whether the store is there
# Each key holds the time at which its bucket is full, by the store's clock.
_TAKE = """
local time = redis.call('TIME')
local now, full_in = time[1] + time[2] / 1e6, {}
for i, key in ipairs(KEYS) do
  local owed = math.max((tonumber(redis.call('GET', key)) or 0) - now, 0) + ARGV[i]
  redis.call('SET', key, string.format('%.6f', now + owed), 'EX', math.ceil(owed) + 1)
  full_in[i] = string.format('%.6f', owed)
end
return full_in
"""


class RateStore:
    def __init__(
        self, settings: LiveSettings, rates: Rates, set_down: Callable[[bool], None]
    ) -> None:
        self._settings = settings
        self._rates = rates
        self._set_down = set_down
        self._redis: Redis | None = None
        self._down = False
        self._called_at = 0.0

    async def exchange(self) -> None:
        """Returns when there is no store. The owner calls it again from time to time."""
        while url := self._settings.current.rates_url:
            busy = self._rates.spent and not self._down
            if busy or monotonic() - self._called_at > _IDLE_EVERY:
                await self._take(url)
            await asyncio.sleep(_EVERY)
        if self._redis:
            await self.close()
            self._note("")

    async def close(self) -> None:
        redis, self._redis = self._redis, None
        if redis:
            await redis.close()

    async def _take(self, url: str) -> None:
        if not self._redis or self._redis.url != url:
            await self.close()
            self._redis = Redis(url)
        # A store that has stalled runs its backlog when it wakes, and would charge those at once.
        spent, self._rates.spent = {} if self._down else self._rates.spent, {}
        keys = [f"rate:{bucket.tenant}:{bucket.rate:g}" for bucket in spent]
        seconds = [count / bucket.rate for bucket, count in spent.items()]
        try:
            # The last key makes an idle call fail where a real one would: on a read-only store.
            answers = await self._redis.run(_TAKE, [*keys, "check"], *seconds, 0)
        except StoreAway as error:
            self._note(str(error))
        else:
            for bucket, full_in in zip(spent, answers, strict=False):
                self._rates.lower(bucket, float(full_in))
            self._note("")
        self._called_at = monotonic()

    def _note(self, problem: str) -> None:
        if problem and not self._down:
            log.warning("rate_limit_store is away, so this gateway limits by itself: %s", problem)
        elif self._down and not problem:
            log.info("rate_limit_store is no longer away")
        self._down = bool(problem)
        self._set_down(self._down)
