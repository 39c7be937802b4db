"""Reads `tools`, `tool_choice` and `response_format`, and works out what they ask of a model."""

import dataclasses
import hashlib
import re
import secrets
from dataclasses import dataclass
from typing import Any

from gateway.errors import nearest, quoted
from gateway.frontends.openai.body import Body, refusal
from gateway.frontends.openai.structured import Values
from gateway.tensors.values import show
from gateway.text.chat import Message
from gateway.text.engines.engine import ANY_OBJECT
from gateway.text.tool_calls import FORMATS, MAX_CALLS, CallReader, forced_format

FIELDS = {"tools", "tool_choice", "parallel_tool_calls"}
MAX_TOOLS = 1024

_ID_LENGTH = 9  # Mistral's templates refuse any other


@dataclass(frozen=True, slots=True)
class Tools:
    given: list[dict[str, Any]]  # empty if the model is to call none
    parameters: dict[str, Any]  # the schema of each, by its name
    required: bool
    only: str | None  # the name of the one that must be called
    parallel: bool

    @classmethod
    def read(cls, body: Body, values: Values) -> "Tools":
        given, parameters = [], {}
        if body.get("tools") not in (None, []):
            given = values.read(body.items("tools", MAX_TOOLS, "a list of tools"), "tools")
        for index, each in enumerate(given):
            function = _function(each, f"tools[{index}]")
            schema = function.get("parameters")
            if schema is not None and type(schema) is not dict:
                raise function.refusal("parameters", "must be a JSON schema, as an object")
            parameters[str(function.text("name"))] = schema or ANY_OBJECT
        word = only = None
        if type(choice := body.get("tool_choice")) is dict:
            only = str(_function(choice, "tool_choice").text("name"))
            if only not in parameters:
                problem = f"names {quoted(only)}, which is not in tools"
                raise body.refusal("tool_choice", f"{problem}; {nearest(only, parameters)}")
        elif (word := body.word("tool_choice", ("auto", "none", "required"))) == "none":
            given = []
        elif word == "required" and not given:
            raise body.refusal("tool_choice", 'is "required", and there are no tools; add some')
        parallel = body.get("parallel_tool_calls") is None or body.flag("parallel_tool_calls")
        return cls(given, parameters, only is not None or word == "required", only, parallel)

    def schema(self) -> dict[str, Any]:
        """That holds an answer to the calls that are required."""
        if self.only is not None:
            return dict(self.parameters[self.only])
        calls, definitions = [], {}
        for index, (name, schema) in enumerate(self.parameters.items()):
            place = f"#/$defs/tool{index}"
            definitions[f"tool{index}"] = _moved(schema, place)
            properties = {"name": {"type": "string", "enum": [name]}, "arguments": {"$ref": place}}
            calls.append(
                ANY_OBJECT
                | {"properties": properties, "required": [*properties]}
                | {"additionalProperties": False}
            )
        counts = {"minItems": 1} | ({} if self.parallel else {"maxItems": 1})
        return {"type": "array", **counts, "items": {"anyOf": calls}, "$defs": definitions}

    def reader(self, form: str) -> CallReader:
        chosen = forced_format(self.only) if self.required else FORMATS[form]
        return CallReader(chosen, self.parameters)

    @property
    def most_calls(self) -> int:
        return MAX_CALLS if self.parallel else 1


def _function(given: Any, path: str) -> Body:
    tool = Body(given, None, {}, path)
    if (kind := tool.get("type")) not in (None, "function"):
        raise tool.refusal("type", f'is {show(kind)}, and only "function" is supported; drop it')
    return Body(tool.require("function"), None, {}, f"{path}.function")


def _moved(schema: Any, place: str) -> Any:
    """A schema's references to its own parts must follow it into a larger one."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = place + target[1:]
    return moved


def read_response_format(body: Body, values: Values) -> dict[str, Any] | None:
    """The schema that the answer must fit."""
    if (given := body.get("response_format")) is None:
        return None
    form = Body(given, ("type", "json_schema"), {}, "response_format")
    form.require("type")
    kind = form.word("type", ("text", "json_object", "json_schema"))
    if kind != "json_schema":
        return ANY_OBJECT if kind == "json_object" else None
    path, known = "response_format.json_schema", ("name", "description", "schema", "strict")
    schema = Body(form.require("json_schema"), known, {}, path).require("schema")
    return values.read_object(schema, f"{path}.schema")


def new_call_id() -> str:
    return secrets.token_hex(_ID_LENGTH)[:_ID_LENGTH]


def with_short_ids(message: Message) -> Message:
    """For Mistral's templates, since a conversation may have begun with another model."""

    def short(given: str) -> str:
        fits = re.fullmatch(f"[A-Za-z0-9]{{{_ID_LENGTH}}}", given)
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:_ID_LENGTH]

    more = dict(message.more)
    if "tool_call_id" in more:
        more["tool_call_id"] = short(more["tool_call_id"])
    if "tool_calls" in more:
        more["tool_calls"] = [c | {"id": short(c.get("id", ""))} for c in more["tool_calls"]]
    return dataclasses.replace(message, more=more)


def needs_setting(param: str, model: str) -> Exception:
    return refusal(
        param,
        f'cannot be honoured: the gateway does not know how model "{model}" writes a tool call; '
        f"set models.{model}.tools to hermes, llama3 or mistral, or to ignore to drop the tools",
    )
