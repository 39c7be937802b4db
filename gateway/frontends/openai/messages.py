"""Reads the messages of a chat into the form that chat templates take."""

from typing import Any

from gateway.frontends.openai.body import Body, Unsupported
from gateway.tensors.offload import MANY, require_thread, stop_if_abandoned
from gateway.tensors.values import show
from gateway.text.long_text import Text, join_lines

MAX_MESSAGES = 10_000

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_FIELDS = {"role", "content", "name", "annotations"}
# A client that sends a reply back as history includes these, empty.
_UNSUPPORTED: Unsupported = {
    "tool_calls": ([],),
    **dict.fromkeys(["tool_call_id", "function_call", "audio", "refusal"], ()),
}


def read_messages(body: Body) -> list[dict[str, Text]]:
    given = body.items("messages", MAX_MESSAGES, "a list of messages")
    if len(given) > MANY // 8:
        require_thread()
    return [_message(each, f"messages[{index}]") for index, each in enumerate(given)]


def _message(given: Any, path: str) -> dict[str, Text]:
    stop_if_abandoned()
    body = Body(given, _FIELDS, _UNSUPPORTED, path)
    body.require("role")
    message: dict[str, Text] = {"role": _ROLES[body.word("role", _ROLES) or ""]}
    if type(body.get("content")) is list:
        parts = enumerate(body.items("content", MANY, "a string or a list of parts"))
        message["content"] = join_lines([_part(each, f"{path}.content[{n}]") for n, each in parts])
    else:
        message["content"] = body.text("content")
    if body.get("name") is not None:
        message["name"] = body.text("name")
    return message


def _part(given: Any, path: str) -> Text:
    part = Body(given, given if type(given) is dict else (), {}, path)
    if (kind := part.require("type")) != "text":
        raise part.refusal("type", f"is {show(kind)}, and this gateway takes only text; drop it")
    return part.text("text")
