"""What the gateway asks of an engine that writes text. No I/O."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from gateway.tensors.model import Model

Value = bool | int | float | str | list[str]

REPORTS = ("finish_reason", "num_input_tokens", "num_output_tokens")  # outputs, if it has them
ANY_OBJECT: dict[str, Any] = {"type": "object"}


class NoInput(Exception):
    """The model has no input for this field of the request."""

    def __init__(self, field: str) -> None:
        self.field = field


@dataclass(frozen=True, slots=True)
class Generation:
    prompt: str
    max_tokens: int
    sampling: dict[str, int | float]  # what the caller gave, under vLLM's names
    stops: list[str]
    stream: bool
    schema: dict[str, Any] | None = None  # that the answer must fit
    keep_special_tokens: bool = False  # a tool call may begin with one


class Engine(ABC):
    stream_input: ClassVar[str]
    no_echo_input: ClassVar[str]  # the BOOL that leaves the prompt out of the answer
    one_token: ClassVar[tuple[str, int | str]]  # the input that limits an answer, and its least
    always_sent: ClassVar[frozenset[str]]  # so a model may require these inputs
    too_long: ClassVar[re.Pattern[str]]  # in its error for a prompt that is too long

    def __init__(self, model: Model) -> None:
        self.model = model

    @classmethod
    @abstractmethod
    def fits(cls, model: Model) -> bool: ...

    @abstractmethod
    def own_inputs(self, generation: Generation) -> dict[str, Value]:
        """Those that the model lacks are left out later, so raise NoInput where that matters."""

    @property
    def enforces_schemas(self) -> bool:
        return False

    @property
    def repeats_itself(self) -> bool:
        """Whether each response of a stream holds the whole text so far."""
        return False

    @property
    def decodes_tokens_alone(self) -> bool:
        """Whether a stream's text can differ from that of a whole answer."""
        return False

    @property
    def can_stream(self) -> bool:
        return self.model.decoupled and self.stream_input in self.model.inputs

    @property
    def takes_max_tokens(self) -> bool:
        return self.one_token[0] in self.model.inputs

    def may_echo(self, stream: bool) -> bool:
        return self.no_echo_input not in self.model.inputs

    def inputs(self, generation: Generation) -> dict[str, Value]:
        flags = self.no_echo_input, *(f"return_{name}" for name in REPORTS)
        common: dict[str, Value] = dict.fromkeys(flags, True)
        common |= {"text_input": generation.prompt, self.stream_input: generation.stream}
        return common | self.own_inputs(generation)
