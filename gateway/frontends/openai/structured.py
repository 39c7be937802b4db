"""Reads the JSON values that a request hands on whole: tools, schemas and templates' variables."""

import math
from typing import Any

from gateway.frontends.openai.body import read_text, refusal
from gateway.tensors.json_body import ArrayText, FloatText
from gateway.tensors.offload import MANY, require_thread, stop_if_abandoned
from gateway.text.long_text import LongText

MAX_SIZE = 4_000_000  # characters, over all of one request's values
MAX_DEPTH = 32

_SIZE_OF_A_VALUE = 8


class Values:
    def __init__(self) -> None:
        self._size = self._count = 0

    def read(self, value: Any, param: str, depth: int = 0) -> Any:
        """As the `json` module would give it."""
        if depth > MAX_DEPTH:
            raise refusal(param, f"is nested more than {MAX_DEPTH} levels deep; flatten it")
        if type(value) is ArrayText:
            self._take(value.end - value.start, param)
            value = value.load()
        self._take(len(value) if isinstance(value, str | LongText) else _SIZE_OF_A_VALUE, param)
        if type(value) is dict:
            return {self.read(k, param): self.read(v, param, depth + 1) for k, v in value.items()}
        if type(value) is list:
            return [self.read(item, param, depth + 1) for item in value]
        if type(value) is FloatText and not math.isfinite(value := float(value)):
            raise refusal(param, "holds a number that is not finite; remove it")
        return str(read_text(value, param)) if isinstance(value, str | LongText) else value

    def read_object(self, value: Any, param: str) -> dict[str, Any]:
        if type(value) is not dict:
            raise refusal(param, "must be a JSON object")
        found: dict[str, Any] = self.read(value, param)
        return found

    def _take(self, size: int, param: str) -> None:
        self._size, self._count = self._size + size, self._count + 1
        if self._count % MANY == 0:
            require_thread()
            stop_if_abandoned()
        if self._size > MAX_SIZE:
            raise refusal(
                param,
                f"brings the request's tools, calls, schemas and variables to over {MAX_SIZE} "
                "characters; send less",
            )
