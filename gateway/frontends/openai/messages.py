"""Reads the messages of a chat."""

from typing import Any

from gateway.errors import InvalidRequest
from gateway.frontends.openai.body import Body, Unsupported
from gateway.frontends.openai.structured import Values
from gateway.tensors import json_body
from gateway.tensors.offload import MANY, require_thread, stop_if_abandoned
from gateway.tensors.values import show
from gateway.text.chat import Message
from gateway.text.long_text import Text
from gateway.text.tool_calls import MAX_CALLS

MAX_MESSAGES = 10_000

_ROLES = {"developer": "system", **{role: role for role in ("system", "user", "assistant", "tool")}}
# A client that sends a reply back as history includes these, empty.
_UNSUPPORTED: Unsupported = {"function_call": (), "audio": (), "images": ([],)}
_REASONING = ("reasoning_content", "thinking", "reasoning")


def read_messages(body: Body, values: Values) -> list[Message]:
    given = body.items("messages", MAX_MESSAGES, "a list of messages")
    if len(given) > MANY // 8:
        require_thread()
    return [_message(each, f"messages[{index}]", values) for index, each in enumerate(given)]


def _message(given: Any, path: str, values: Values) -> Message:
    stop_if_abandoned()
    body = Body(given, None, _UNSUPPORTED, path)
    body.require("role")
    role, more = _ROLES[body.word("role", _ROLES) or ""], dict[str, Any]()
    for name in ("name", "tool_call_id"):
        if body.get(name) is not None:
            more[name] = values.read(body.text(name), f"{path}.{name}")
    if reasoning := next((body.get(n) for n in _REASONING if type(body.get(n)) is str), None):
        # Templates know it by both names.
        more |= dict.fromkeys(_REASONING[:2], values.read(reasoning, f"{path}.reasoning_content"))
    if body.get("tool_calls") not in (None, []):
        if role != "assistant":
            raise body.refusal("tool_calls", "belongs in an assistant's message; move it there")
        calls = enumerate(body.items("tool_calls", MAX_CALLS, "a list of calls"))
        more["tool_calls"] = [_call(each, f"{path}.tool_calls[{n}]", values) for n, each in calls]
    return Message(role, _content(body, path, role, "tool_calls" in more), more)


def _content(body: Body, path: str, role: str, has_calls: bool) -> list[Text]:
    given = body.get("content")
    if given in (None, []) and role == "assistant":
        if body.get("refusal") is not None:
            return [body.text("refusal")]
        if has_calls or body.has("content"):  # a reply with no text comes back as null
            return []
    if type(given) is not list:
        return [body.text("content")]
    parts = enumerate(body.items("content", MANY, "a string or a list of parts"))
    return [_part(each, f"{path}.content[{n}]") for n, each in parts]


def _part(given: Any, path: str) -> Text:
    part = Body(given, None, {}, path)
    if (kind := part.require("type")) not in ("text", "refusal"):
        raise part.refusal("type", f"is {show(kind)}, and this gateway takes only text; drop it")
    return part.text(kind)


def _call(given: Any, path: str, values: Values) -> dict[str, Any]:
    """Templates take the arguments as an object, where OpenAI's API has a string."""
    call = Body(given, None, {}, path)
    function = Body(call.require("function"), None, {}, f"{path}.function")
    arguments, param = function.get("arguments") or {}, f"{path}.function.arguments"
    if type(arguments) is str:
        try:
            arguments = json_body.loads(values.read(arguments, param).encode())
        except InvalidRequest:
            raise function.refusal("arguments", "is not valid JSON; correct it") from None
    name = values.read(function.text("name"), f"{path}.function.name")
    found = {"name": name, "arguments": values.read_object(arguments, param)}
    own_id = {} if call.get("id") is None else {"id": values.read(call.text("id"), f"{path}.id")}
    return {**own_id, "type": "function", "function": found}
