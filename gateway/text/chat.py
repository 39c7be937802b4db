"""A conversation, as a chat template gets it."""

from dataclasses import dataclass, field
from typing import Any

from gateway.text.long_text import Text


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    parts: list[Text]  # of its content; none if it only calls tools
    more: dict[str, Any] = field(default_factory=dict)  # such as `name` and `tool_calls`


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # that the caller sets
