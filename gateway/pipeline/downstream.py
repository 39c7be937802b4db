"""What a front end implements: the caller's side of one inference request."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from gateway.errors import GatewayError
from gateway.pipeline.codec import Codec, Encoded
from gateway.tensors.model import Model
from gateway.tensors.tensor import Buffer


class Downstream(ABC):
    """The pipeline calls these methods in this order. All but the last three may raise errors."""

    route: str  # names the request's span
    body_may_set_deadline = False

    @abstractmethod
    def read_headers(self) -> tuple[str, str]:
        """Puts the caller's timeout and priority in the context.

        Returns the model and version that are named outside the body. Either may be empty.
        """

    @abstractmethod
    def header_values(self, name: str) -> list[bytes]:
        """Every value of the header, whose name is in lower case. May be called at any time."""

    @abstractmethod
    def body_size(self) -> int:
        """The size that the caller has declared, or 0."""

    def parse_work(self, size: int) -> int:
        """How many bytes of a body of this size must be parsed, and not only copied."""
        return size

    @abstractmethod
    async def read_body(self) -> list[Buffer]:
        """The context's claim covers `body_size`. This must grow it before it holds more."""

    @abstractmethod
    def parse(self, body: list[Buffer]) -> Codec:
        """Does no I/O, and may run in a thread."""

    @abstractmethod
    def watch_for_hang_up(self) -> None:
        """From now until `finish`, interrupts the deadline with HungUp if the caller leaves."""

    def wants_stream(self, model: Model) -> bool:
        """Whether to call `stream`. If not, the model must give exactly one response."""
        return False

    async def stream(self, responses: AsyncIterator[Encoded]) -> Encoded | None:
        """Sends each response to the caller, or returns them all as one reply."""
        raise NotImplementedError

    async def compress(self, reply: Encoded) -> Encoded:
        """For a reply that is not streamed."""
        return reply

    def present(self, error: GatewayError) -> GatewayError:
        """The error as this protocol reports it, and so as it is recorded."""
        return error

    @abstractmethod
    def span_attributes(self, error: GatewayError | None) -> dict[str, object]:
        """Those of OpenTelemetry's conventions for this protocol, once the request has ended."""

    @abstractmethod
    async def finish(self, reply: Encoded | None, error: GatewayError | None) -> None:
        """Sends the reply or the error. Both are None after a whole stream has been sent."""
