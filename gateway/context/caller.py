"""What a request says of itself outside its body."""

from collections.abc import Hashable
from dataclasses import dataclass

from gateway.admission.priority import Priority


@dataclass(slots=True)
class Caller:
    request_id: str
    peer: Hashable = None  # the same for all requests of one connection
    authorization: bytes = b""
    traceparent: str = ""
    priority: Priority = Priority.NORMAL
    routing_key: bytes = b""  # keeps a caller on one target of an alias
    may_split: bool = False  # its rows are separate items

    @property
    def sampled(self) -> bool:
        """Whether it asks for a trace."""
        return bool(self.traceparent and int(self.traceparent[-1], 16) & 1)
