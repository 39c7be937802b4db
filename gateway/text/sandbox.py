"""Runs a chat template in jinja2's sandbox. Importing this module needs the extra `text`."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.nodes import Call, EnvironmentAttribute, ExprStmt, For, Node
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gateway.errors import InvalidRequest, SetupError, quoted
from gateway.tensors.offload import Abandoned, stop_if_abandoned

_MAX_REPEATED = 2**20
_MAX_POWER_BITS = 4096


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it so)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """jinja2's sandbox keeps a template from Python's objects, but not from using up the CPU."""

    intercepted_binops = frozenset({"*", "**"})
    stop_if_abandoned = staticmethod(stop_if_abandoned)

    def stoppable(self, tree: nodes.Template, names: dict[str, str]) -> jinja2.Template:
        """A loop may neither call nor write anything, so each of its rounds gets a check."""
        for loop in list(tree.find_all(For)):
            check = Call(EnvironmentAttribute("stop_if_abandoned"), [], [], None, None)
            loop.body.insert(0, ExprStmt(check).set_lineno(loop.lineno).set_environment(self))
        return self.from_string(tree, names)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        stop_if_abandoned()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for items, times in ((left, right), (right, left)):
            repeats = isinstance(items, Sequence) and isinstance(times, int)
            if repeats and len(items) * times > _MAX_REPEATED:
                raise SecurityError("it repeats a value too often")
        whole = isinstance(left, int) and isinstance(right, int)
        if whole and operator == "**" and left.bit_length() * right > _MAX_POWER_BITS:
            raise SecurityError("it makes too large a number")
        return super().call_binop(context, operator, left, right)


def _raise_exception(message: object) -> NoReturn:
    raise InvalidRequest(
        f"the model's chat template refuses these messages: {quoted(str(message), 300)}"
    )


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """jinja2's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


# Templates are written for the options and functions that transformers gives them.
_SANDBOX = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(raise_exception=_raise_exception, strftime_now=time.strftime)
GLOBALS = frozenset(_SANDBOX.globals)


class Program:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        try:
            tree = _SANDBOX.parse(source)
            self.literals = list(_literals(tree))  # all the text that it can write by itself
            self.deleted = set(_deleted(tree))
            self.variables = meta.find_undeclared_variables(tree)
            self.optional_variables = set(_tested(tree))
            self._template = _SANDBOX.stoppable(tree, dict(special_tokens))
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"line {error.lineno} of the chat template is not valid Jinja: {error.message}"
            ) from None
        except (SyntaxError, RecursionError):  # from the Python that it is compiled to
            raise SetupError(
                "the chat template is nested too deeply, or has a `break` outside a loop"
            ) from None

    def run(self, messages: list[Any], names: Mapping[str, Any]) -> Iterator[str]:
        """The prompt, in pieces."""
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            for piece in self._template.generate({**usual, **names, "messages": messages}):
                stop_if_abandoned()
                if not piece.isascii():
                    piece.encode()  # half a surrogate pair cannot be sent
                yield piece
        except (InvalidRequest, Abandoned):
            raise
        except Exception as error:  # a template can raise anything
            raise InvalidRequest(
                f"the model's chat template failed on these messages: {quoted(str(error), 300)}; "
                "change them, or ask the gateway's operator to check the template"
            ) from None


def _literals(tree: Node) -> Iterator[str]:
    yield from (node.data for node in tree.find_all(nodes.TemplateData))
    yield from (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))


def _deleted(tree: Node) -> Iterator[str]:
    """The strings that it replaces with nothing."""
    calls = [(getattr(n.node, "attr", ""), n.args) for n in tree.find_all(Call)]
    for name, arguments in calls + [(n.name, n.args) for n in tree.find_all(nodes.Filter)]:
        match name, arguments:
            case "replace", [nodes.Const(value=str(old)), nodes.Const(value=""), *_] if old:
                yield old


def _tested(tree: Node) -> Iterator[str]:
    """The variables that it is ready to do without."""
    for node in (*tree.find_all(nodes.Test), *tree.find_all(nodes.Filter)):
        if node.name in ("defined", "undefined", "default") and isinstance(node.node, nodes.Name):
            yield node.node.name
