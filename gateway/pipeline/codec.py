"""How the pipeline decodes a request and encodes its reply without knowing their format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from gateway.tensors.json_reply import json_size
from gateway.tensors.model import Model
from gateway.tensors.tensor import Buffer, Reply, Request


@dataclass(slots=True)
class Encoded:
    """A reply in the caller's format."""

    chunks: list[Buffer]
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)  # that describe the chunks

    @property
    def size(self) -> int:
        return sum(map(len, self.chunks))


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

    def read_sequence(self, parameters: Mapping[str, object]) -> None:
        self.sequence_id = parameters.get("sequence_id")
        if self.sequence_id:
            self.sequence_start = parameters.get("sequence_start") is True
            self.sequence_end = parameters.get("sequence_end") is True

    @abstractmethod
    def decode(self, model: Model, request_id: str) -> Request: ...

    @abstractmethod
    def encode(self, reply: Reply) -> Encoded: ...

    def encode_work(self, reply: Reply) -> int:
        return sum(map(json_size, reply.outputs))
