"""`requests_per_second`, over all of a gateway's workers. No I/O.

A tenant's bucket is one shared number: the time at which it will be full again. Each request moves
that on by one over the rate. A request that would move it more than a second away is refused.
"""

from collections.abc import Callable, MutableSequence
from dataclasses import dataclass

from gateway.errors import RateLimited
from gateway.runtime.shared_numbers import Numbers

_BURST = 1.0  # seconds


@dataclass(eq=False, slots=True)
class Bucket:
    tenant: str
    rate: float
    full_at: MutableSequence[float]


class Rates:
    def __init__(self, numbers: Numbers, clock: Callable[[], float]) -> None:
        self.spent: dict[Bucket, int] = {}  # tokens, since the store last took this away
        self._numbers = numbers
        self._clock = clock
        self._buckets: dict[str, Bucket] = {}

    def take(self, tenant: str, rate: float, for_store: bool) -> None:
        """Takes a token, or raises."""
        bucket = self._buckets.get(tenant)
        if bucket is None or bucket.rate != rate:
            full_at = self._numbers.block(1, "rate", tenant, rate)
            bucket = self._buckets[tenant] = Bucket(tenant, rate, full_at)
        now, interval = self._clock(), 1 / rate
        owed = max(bucket.full_at[0] - now, 0.0)
        if (wait := owed - max(_BURST - interval, 0.0)) > 1e-6:
            raise RateLimited(
                f'tenant "{tenant}" may send {rate:g} requests a second '
                f"(tenants.{tenant}.requests_per_second); slow down, and retry",
                retry_after=wait,
            )
        bucket.full_at[0] = now + owed + interval
        if for_store:
            self.spent[bucket] = self.spent.get(bucket, 0) + 1

    def lower(self, bucket: Bucket, full_in: float) -> None:
        """Takes in what all gateways have spent: the store's bucket is full in so many seconds."""
        unreported = self.spent.get(bucket, 0) / bucket.rate
        bucket.full_at[0] = max(bucket.full_at[0], self._clock() + full_in + unreported)
