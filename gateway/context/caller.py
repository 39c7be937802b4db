"""What a request says of itself outside its body."""

from collections.abc import Hashable
from dataclasses import dataclass

from gateway.admission.priority import Priority


@dataclass(slots=True)
class Caller:
    request_id: str
    peer: Hashable = None  # the same for all requests of one connection
    authorization: bytes = b""
    trace_headers: tuple[tuple[str, str], ...] = ()  # traceparent, and then any tracestate
    priority: Priority = Priority.NORMAL
    routing_key: bytes = b""  # keeps a caller on one target of an alias
    may_split: bool = False  # its rows are separate items

    @property
    def sampled(self) -> bool:
        """Whether it asks for a trace."""
        return bool(self.trace_headers and int(self.trace_headers[0][1][-1], 16) & 1)
