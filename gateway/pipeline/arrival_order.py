"""The order in which steps of sequences have arrived, while some bodies are not yet parsed.

Each sequence of a tenant has a queue. A step that joins it first gives a place there to each
earlier body that is unparsed and could be a step of the same sequence. A body loses the place once
a search, or the parser, shows that it is not. So a body is searched only if a step is behind it.
"""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field

from gateway.runtime.fifo import FifoQueues, Position
from gateway.tensors.sequence_search import SLICE_BYTES, SequenceSearch
from gateway.tensors.tensor import Buffer


@dataclass(eq=False, slots=True)
class UnparsedBody:
    tenant: str
    search: SequenceSearch
    places: dict[Hashable, Position] = field(default_factory=dict)  # by sequence


class ArrivalOrder:
    def __init__(self) -> None:
        self._queues = FifoQueues()
        self._bodies: list[UnparsedBody] = []  # limits.max_queued_bytes bounds their number

    def add(self, tenant: str, body: list[Buffer]) -> UnparsedBody:
        self._bodies.append(unparsed := UnparsedBody(tenant, SequenceSearch(body)))
        return unparsed

    def remove(self, body: UnparsedBody) -> None:
        self._bodies.remove(body)
        while body.places:
            body.places.popitem()[1].leave()

    def join(self, tenant: str, sequence: Hashable, own: UnparsedBody | None = None) -> Position:
        """`own` is the step's body, if that was added. It must be removed next."""
        if own and sequence in own.places:
            return own.places.pop(sequence)
        for body in self._bodies:
            if body is own:
                break
            if (
                body.tenant == tenant
                and sequence not in body.places
                and body.search.could_be(sequence)
            ):
                body.places[sequence] = self._queues.join(tenant, sequence)
        return self._queues.join(tenant, sequence)

    async def wait_until_first(self, position: Position) -> None:
        while not position.first.is_set() and self._search_some(position):
            await asyncio.sleep(0)
        await position.first.wait()

    def _search_some(self, position: Position) -> bool:
        """Whether it stopped early, to let the event loop do other work."""
        searched, sequence = 0, position.key
        for body in self._bodies:
            if body.tenant == position.group and sequence in body.places:
                while not body.search.done:
                    if searched >= SLICE_BYTES:
                        return True
                    searched += body.search.advance()
                if not body.search.could_be(sequence):
                    body.places.pop(sequence).leave()
        return False
