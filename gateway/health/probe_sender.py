"""Has a worker send a probe. For one that must be alone, every worker first reserves its models."""

import asyncio
import contextlib
import os
from collections.abc import Iterator

from gateway.errors import GatewayError
from gateway.health.probe_order import ProbeOrder
from gateway.health.probes import Outcome, ProbeResult
from gateway.health.published import PROBE, RELEASE, RESERVE
from gateway.runtime.hub import Hub, Member
from gateway.runtime.messages import PeerLost


class ProbeSender:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._turn = hub, 0
        self._last_number = os.getpid() << 32  # a worker may still hold the last coordinator's

    async def send(self, order: ProbeOrder) -> ProbeResult:
        if not (workers := self._hub.workers()):
            return ProbeResult(Outcome.UNKNOWN)
        if not order.routine:
            self._hub.publish()  # the worker must know the model
        try:
            with self._reservation(workers if order.alone else []) as number:
                if order.alone and not await _all_reserve(workers, number, order):
                    return ProbeResult(Outcome.CROWDED)
                return await self._ask_one_of(workers, order)
        except PeerLost:
            return ProbeResult(Outcome.UNKNOWN)
        except GatewayError as error:  # otherwise the model would never be probed again
            return ProbeResult(Outcome.NOT_RUN, error=error.message)

    async def _ask_one_of(self, workers: list[Member], order: ProbeOrder) -> ProbeResult:
        """Always the same, so that the others can sleep, until it fails to send one."""
        for _ in workers[:2]:
            turn = self._turn
            result = await workers[turn % len(workers)].peer.ask(PROBE, order.request())
            if result.outcome is not Outcome.NOT_RUN:
                break
            self._turn = max(self._turn, turn + 1)
        return result

    @contextlib.contextmanager
    def _reservation(self, workers: list[Member]) -> Iterator[int]:
        self._last_number = number = self._last_number + 1
        try:
            yield number
        finally:
            for worker in workers:
                worker.peer.tell(RELEASE, number)


async def _all_reserve(workers: list[Member], number: int, order: ProbeOrder) -> bool:
    async def reserve(worker: Member) -> bool:
        address, drain = order.tracker.replica.address, not order.beside_callers
        with contextlib.suppress(PeerLost):
            return await worker.peer.ask(RESERVE, number, address, list(order.alone), drain)
        return False  # its callers' requests may still be inside Triton

    return all(await asyncio.gather(*map(reserve, workers)))
