"""Sends a request to where an earlier one with its id runs, since it may be meant to stop that.

It follows the earlier one if it came on the same connection, or if its input `stop` is true.
"""

import asyncio
from dataclasses import dataclass, field
from time import monotonic
from weakref import WeakValueDictionary

from gateway.admission.job import Permit
from gateway.admission.priority import Priority
from gateway.routing.attempt import Attempt
from gateway.routing.call import Call
from gateway.routing.dispatcher import Dispatcher
from gateway.routing.sequence_table import ENDED, Seen, SequenceTable, digest
from gateway.runtime.shared_numbers import SharedNumbers
from gateway.tensors.model import Model
from gateway.triton.mirror import MirroredCluster

_ARRIVES_WITHIN = 0.1  # Triton does not say when it has received a request

Key = tuple[str, str | None]  # the name that the caller gave, and the id, which holds the tenant


@dataclass(eq=False, slots=True)
class _Running:
    attempt: Attempt
    has_pass: bool  # for one follower, or a caller could skip the queue by always giving one id
    task: asyncio.Task[object] | None = None  # its call's
    left_queue: asyncio.Event = field(default_factory=asyncio.Event)


class SameId:
    def __init__(
        self, cluster: MirroredCluster, dispatcher: Dispatcher, numbers: SharedNumbers
    ) -> None:
        self._cluster = cluster
        self._dispatcher = dispatcher
        # The oldest first. Each is listed for its own connection, and under None for any.
        self._running: dict[tuple[Key, object], dict[_Running, None]] = {}
        self._stopping = WeakValueDictionary[tuple[Key, object], asyncio.Lock]()
        self._table = SequenceTable(numbers, "ids")  # for a stop that meets another worker

    async def send(self, attempt: Attempt) -> Call:
        key, peer = (attempt.asked[0], attempt.request.id), attempt.caller.peer
        if not _stops(attempt):
            if stopping := self._stopping.get((key, peer)):
                async with stopping:  # or it could pass that stop, and be the one that is stopped
                    pass
            return await self._run(key, attempt)
        async with self._stopping.setdefault((key, peer), asyncio.Lock()):
            if listed := self._running.get((key, peer)) or self._running.get((key, None)):
                await self._follow(listed, attempt, stops=True)
            else:
                self._follow_another_worker(key, attempt)
            return await self._dispatcher.send(attempt)

    async def _run(self, key: Key, attempt: Attempt) -> Call:
        peer = attempt.caller.peer or None
        earlier = self._running.get((key, peer)) if peer else None
        running, lists = _Running(attempt, has_pass=not earlier), {(key, peer), (key, None)}
        for each in lists:
            self._running.setdefault(each, {})[running] = None

        def record(seen: Seen) -> None:
            if attempt.model.stop_input and attempt.address:
                self._table.record(key, seen, attempt.granted_at)

        def sent(_: Permit) -> None:
            running.task = asyncio.current_task()
            running.left_queue.set()
            until = monotonic() + attempt.settings.max_timeout_ms / 1000
            record(Seen(0, digest(attempt.address, attempt.model.key), until))

        def ended(_: object = None) -> None:
            for each in lists:
                del self._running[each][running]
                if not self._running[each]:
                    del self._running[each]
            running.left_queue.set()
            if (key, None) not in self._running:
                record(ENDED)

        attempt.on_send = sent
        try:
            if earlier:
                await self._follow(earlier, attempt, stops=False)
            return await self._dispatcher.send(attempt)
        finally:
            if running.task and not running.task.done():
                running.task.add_done_callback(ended)  # a stream, or a call whose caller has left
            else:
                ended()

    async def _follow(self, listed: dict[_Running, None], attempt: Attempt, stops: bool) -> None:
        """A stop is for the newest. Any other request joins the oldest, and so all of them."""
        while running := next(reversed(listed) if stops else iter(listed), None):
            if running.attempt.progress is attempt.progress:
                return
            if running.left_queue.is_set():
                earlier = running.attempt
                if (left := earlier.granted_at + _ARRIVES_WITHIN - monotonic()) > 0:
                    await asyncio.wait([earlier.answer], timeout=left)
                self._pin(attempt, earlier.address, earlier.model, stops or running.has_pass)
                running.has_pass = False
                return
            await running.left_queue.wait()

    def _follow_another_worker(self, key: Key, attempt: Attempt) -> None:
        seen = self._table.find(key)
        for replica in self._cluster.live() if seen else ():
            for model in replica.catalog.by_key.values():
                if seen and model.stop_input and digest(replica.address, model.key) == seen.place:
                    self._pin(attempt, replica.address, model, urgent=True)

    def _pin(self, attempt: Attempt, address: str, model: Model, urgent: bool) -> None:
        """An alias may have chosen another target, or a newer version may have come since."""
        named = attempt.asked[1]
        if attempt.replicas is not None or named not in ("", model.version):
            return  # it is a retry, or is meant for another version
        if model.signature == attempt.model.signature:
            attempt.model, attempt.version = model, model.version
            attempt.replicas, attempt.may_run_twice = frozenset([address]), False
            if urgent:  # the request that it stops may hold the last permit
                attempt.priority, attempt.next_step, attempt.committed = Priority.URGENT, True, True


def _stops(attempt: Attempt) -> bool:
    name = attempt.model.stop_input
    return any(any(tensor.data()) for tensor in attempt.request.inputs if tensor.name == name)
