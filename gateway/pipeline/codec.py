"""What the inference routes have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from gateway.tensors.model import Model
from gateway.tensors.tensor import BYTES, Buffer, Reply, Request, Tensor


@dataclass(slots=True)
class Encoded:
    chunks: list[Buffer]
    json_length: int | None = None  # set where binary tensors follow the JSON


class Codec(ABC):
    """One request, parsed as far as it can be without its model, and the way to answer it."""

    model: str
    version: str
    timeout: float | None = None
    # Bytes that take a parser's time to decode, which decides where the job runs.
    decode_work = 0
    binary_reply = False

    @abstractmethod
    def decode(self, model: Model, request_id: str) -> Request: ...

    @abstractmethod
    def encode(self, reply: Reply) -> Encoded: ...

    def encode_work(self, reply: Reply) -> int:
        """Like decode_work: about how long the JSON will be."""
        return sum(map(json_size, reply.outputs))


def json_size(tensor: Tensor) -> int:
    return tensor.size if tensor.datatype == BYTES else 12 * tensor.count
