"""Reads the fields of a request's JSON object. Each refusal names its field. Null is absent."""

from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from gateway.errors import InvalidRequest, nearest, quoted
from gateway.frontends.openai.errors import BadParameter
from gateway.tensors import fields
from gateway.tensors.json_body import ArrayText, exact
from gateway.tensors.values import show
from gateway.text.long_text import LongText, Text, head

INT32_MAX = 2**31 - 1

# For each field that the gateway cannot honour, the values that ask for nothing.
Unsupported = Mapping[str, tuple[object, ...]]

# These cannot change an answer, so every route accepts them.
BOOKKEEPING = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
BOOKKEEPING |= {
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "cache_prompt",
}
BOOKKEEPING |= {"request_id", "session_id", "chat_id", "keep_alive", "timings_per_token"}


class Body:
    def __init__(
        self, given: Any, known: Collection[str] | None, unsupported: Unsupported, path: str = ""
    ) -> None:
        """`path` is the name of a nested object. Without `known`, it may have any further field."""
        if type(given) is not dict:
            message = f"must be a JSON object, not {show(given)}"
            raise refusal(path, message) if path else InvalidRequest(f"the body {message}")
        self._given = given
        self._prefix = path and f"{path}."
        for name in unsupported if known is None else given:
            if name not in (known or ()) and given.get(name) is not None:
                self._check_unsupported(name, known or (), unsupported)

    def has(self, name: str) -> bool:
        """Even as null."""
        return name in self._given

    def get(self, name: str) -> Any:
        return exact(self._given.get(name))

    def _check_unsupported(
        self, name: str, known: Collection[str], unsupported: Unsupported
    ) -> None:
        if name not in unsupported:
            raise self.refusal(name[:80], f"is not a known parameter; {nearest(name, known)}")
        value = self.get(name)
        for harmless in unsupported[name]:
            if value == harmless and (type(value) is bool) == (type(harmless) is bool):
                return
        given = "" if isinstance(value, list | dict | ArrayText) else f"= {show(value)} "
        raise self.refusal(name, f"{given}is not supported by this gateway; leave it out")

    def refusal(self, name: str, problem: str) -> BadParameter:
        return refusal(self._prefix + name, problem)

    def require(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise self.refusal(name, "is missing; add it")
        return value

    def model(self) -> str:
        given = self.require("model")
        try:
            name = fields.read_text(given, '"model"').strip()
        except InvalidRequest as error:
            raise BadParameter("model", error.message) from None
        if not name:
            raise self.refusal("model", "is empty; GET /v1/models lists the names")
        return name

    def text(self, name: str) -> Text:
        return read_text(self.require(name), self._prefix + name)

    def word(self, name: str, choices: Collection[str]) -> str | None:
        if (value := self.get(name)) is None:
            return None
        if type(value) is str and (word := value.strip().lower()) in choices:
            return word
        listed = " or ".join(map(quoted, choices))
        raise self.refusal(name, f"must be {listed}, not {show(value)}")

    def flag(self, name: str) -> bool:
        value = self.get(name)
        if value is not None and type(value) is not bool:
            raise self.refusal(name, f"must be true or false, not {show(value)}")
        return bool(value)

    def integer(self, name: str, low: int = 1, high: int = INT32_MAX) -> int | None:
        if (value := self.get(name)) is None:
            return None
        if _is_within(value, low, high) and value == int(value):
            return int(value)
        raise self.refusal(name, f"must be a whole number from {low} to {high}, not {show(value)}")

    def number(self, name: str, low: float, high: float) -> float | None:
        if (value := self.get(name)) is None:
            return None
        if _is_within(value, Decimal(str(low)), Decimal(str(high))):
            return float(value)
        raise self.refusal(name, f"must be a number from {low} to {high}, not {show(value)}")

    def items(self, name: str, most: int, what: str) -> list[Any]:
        """A list that is not empty."""
        value = self.require(name)
        if type(value) is not list:
            value = head(value, 1024) if type(value) is LongText else value
            found = "a list of numbers" if type(value) is ArrayText else show(value)
            raise self.refusal(name, f"must be {what}, not {found}")
        if not value:
            raise self.refusal(name, "is an empty list; send at least one item")
        if len(value) > most:
            raise self.refusal(name, f"has {len(value)} items, and the limit is {most}; send fewer")
        return value


def refusal(param: str, problem: str) -> BadParameter:
    return BadParameter(param, f"{quoted(param)} {problem}")


def item_refusal(param: str, index: int, problem: str) -> BadParameter:
    return BadParameter(param, f"{param}[{index}] {problem}")


def read_text(value: Any, param: str, index: int | None = None) -> Text:
    if type(value) is LongText:
        return value
    if type(value) is not str:
        problem = f"must be a string, not {show(value)}"
    elif value.isascii() or _is_unicode(value):
        return value
    else:
        problem = "holds half a surrogate pair; remove it"
    raise refusal(param, problem) if index is None else item_refusal(param, index, problem)


def holds_token_ids(value: Any) -> bool:
    if type(value) is list and value:
        value = value[0]
        return type(value[0] if type(value) is list and value else value) is int
    return type(value) is ArrayText


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _is_within(value: Any, low: int | Decimal, high: int | Decimal) -> bool:
    is_number = type(value) is int or (type(value) is Decimal and value.is_finite())
    return is_number and bool(low <= value <= high)
