"""How the pipeline decodes a request and encodes its reply without knowing their format."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field

from gateway.tensors.json_reply import json_size
from gateway.tensors.model import Model
from gateway.tensors.tensor import Buffer, Reply, Request, Tensor


@dataclass(slots=True)
class Encoded:
    """A reply in the caller's format."""

    chunks: list[Buffer]
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)  # that describe the chunks

    @property
    def size(self) -> int:
        return sum(map(len, self.chunks))


class Pieces(ABC):
    """A request that takes several calls. Each piece is the rows from `start` to before `end`."""

    rows: int  # of all pieces together
    usual_rows: int  # of a piece that is as large as it may be
    size = 0  # the bytes that it holds beside the body's

    @abstractmethod
    def furthest_end(self, start: int) -> int: ...

    def request_work(self, start: int, end: int) -> int:
        return 0

    @abstractmethod
    def request(self, start: int, end: int) -> Request:
        """Only its inputs and rows are used. The rest is as in the request that was decoded."""

    def reduce_work(self, reply: Reply) -> int:
        return 0

    @abstractmethod
    def reduce(self, start: int, end: int, reply: Reply) -> Reply:
        """What is worth keeping of a piece's reply."""

    @abstractmethod
    def join(self, replies: list[Reply]) -> Reply: ...


class Codec(ABC):
    """One request's body, parsed as far as is possible without knowing the model.

    Its methods do no I/O, and may run in a thread. "Work" is the size of a job in bytes of JSON,
    or the equal of that in time. It decides where the job runs: see runtime/executor.py.
    """

    model: str
    version: str
    timeout: float | None = None  # in seconds, if the body states one
    sequence_id: object = None  # the parameter as it was sent, and not yet checked
    sequence_start = sequence_end = False
    decode_work = 0
    binary_reply = False  # encoding will cost next to nothing
    decodes_again = False  # it keeps its values, since another model may need other tensors
    separate_items = False  # its API says that the rows of a batch do not affect each other
    one_item = False  # the caller has left the batch axis out
    pieces: Pieces | None = None  # if `decode` sets this, it has returned only the first piece

    def prepare(self, model: Model) -> Awaitable[None] | None:
        """Runs on the event loop before `decode`. It alone may wait, as for a tokenizer."""
        return None

    def read_sequence(self, parameters: Mapping[str, object]) -> None:
        self.sequence_id = parameters.get("sequence_id")
        if self.sequence_id:
            self.sequence_start = parameters.get("sequence_start") is True
            self.sequence_end = parameters.get("sequence_end") is True

    @abstractmethod
    def decode(self, model: Model, request_id: str) -> Request: ...

    @abstractmethod
    def encode(self, reply: Reply) -> Encoded: ...

    def compared(self, reply: Reply) -> list[Tensor]:
        """What the caller learns from the reply, for comparing two models."""
        return reply.outputs

    def encode_work(self, reply: Reply) -> int:
        return sum(map(json_size, reply.outputs))
