"""The format of POST /v1/chat/completions."""

import difflib
from typing import TYPE_CHECKING, Any

from gateway.config.settings import Settings
from gateway.config.text import TextOfModel
from gateway.errors import InvalidRequest, ModelError, quoted
from gateway.frontends.openai import tools
from gateway.frontends.openai.body import Body, refusal
from gateway.frontends.openai.errors import BadParameter
from gateway.frontends.openai.generation import FIELDS, GenerationCodec
from gateway.frontends.openai.messages import read_messages
from gateway.frontends.openai.sampling import UNSUPPORTED
from gateway.frontends.openai.signatures import misfit
from gateway.pipeline.codec import Encoded
from gateway.runtime.executor import INLINE_BYTES
from gateway.tensors.model import Model
from gateway.text.chat import Chat
from gateway.text.reasoning import Reasoning
from gateway.text.tokens import MAX_CHARACTERS
from gateway.text.tool_calls import CallReader

if TYPE_CHECKING:
    from gateway.text.template import ChatTemplate

_VARIABLES, _MAX_VARIABLES = "chat_template_kwargs", 64
_FIELDS = {*FIELDS, *tools.FIELDS, "messages", _VARIABLES}
_UNSUPPORTED = {**UNSUPPORTED, "add_generation_prompt": (True,), "continue_final_message": (False,)}


class ChatCodec(GenerationCodec):
    route = operation = "chat"
    field = "messages"
    id_prefix = "chatcmpl-"
    objects = "chat.completion", "chat.completion.chunk"
    default_max_tokens = 4096  # every engine needs a number, and vLLM's own is 16

    _reader: CallReader | None = None  # unless the model is to call no tool

    def __init__(self, document: Any, size: int, settings: Settings) -> None:
        body = Body(document, _FIELDS, _UNSUPPORTED)
        super().__init__(body, size, settings)
        self._messages = read_messages(body, self.values)
        self._tools = tools.Tools.read(body, self.values)
        given = body.get(_VARIABLES)
        self._variables = {} if given is None else self.values.read_object(given, _VARIABLES)
        if len(self._variables) > _MAX_VARIABLES:
            raise refusal(_VARIABLES, f"has more than {_MAX_VARIABLES} names; send fewer")
        self._calls: list[dict[str, Any]] = []

    def tokenizing_work(self, size: int) -> int:
        """A template is someone else's code, so it always runs in a thread."""
        return max(super().tokenizing_work(size), INLINE_BYTES)

    def bind(self, model: Model, text: TextOfModel) -> None:
        super().bind(model, text)
        self._format, self._reader, wanted = text.tools, None, self._tools
        if not text.tools and wanted.given:
            raise tools.needs_setting("tools", model.name)
        for index, message in enumerate(() if text.tools else self._messages):
            if message.role == "tool" or "tool_calls" in message.more:
                field = "role" if message.role == "tool" else "tool_calls"
                raise tools.needs_setting(f"messages[{index}].{field}", model.name)
        if text.tools == "ignore" and wanted.required:
            problem = f"cannot be honoured, as models.{model.name}.tools is ignore"
            raise refusal("tool_choice", f"{problem}; leave it out")
        if text.tools and text.tools != "ignore" and wanted.given:
            self._reader = wanted.reader(text.tools)
        self.keeps_special_tokens = bool(self._reader) and not wanted.required

    def schema(self) -> tuple[dict[str, Any] | None, str]:
        if self._tools.required:
            return self._tools.schema(), "tool_choice"
        if self._reader and self.response_schema is not None:
            problem = "would keep the model from calling its tools"
            raise refusal("response_format", f'{problem}; drop it, or send "tool_choice": "none"')
        return super().schema()

    def prompt(self, model: Model) -> str:
        template, bos = self._template(model), self.assets.added_bos or ""
        most = largest = int(self.settings.limits.max_body_bytes)
        if self.assets.limit:
            most = min(most, MAX_CHARACTERS + len(bos))
        messages = self._messages
        if self._format == "mistral":
            messages = [*map(tools.with_short_ids, messages)]
        chat = Chat(messages, self._tools.given if self._reader else None, self._variables)
        try:
            prompt = template.render(chat, most)
        except InvalidRequest as error:
            raise BadParameter("messages", error.message) from None
        if prompt is None and most < largest:
            raise self.too_long(model, f"more than {MAX_CHARACTERS} characters")
        if prompt is None:
            problem = f"makes a prompt of more than {most} characters (limits.max_body_bytes)"
            raise refusal("messages", f"{problem}; shorten it")
        # An engine that enforces a schema leaves no room to close the template's tag.
        self._reasoning = Reasoning("" if self._tools.required else prompt)
        return prompt.removeprefix(bos)

    def _template(self, model: Model) -> "ChatTemplate":
        template = self.assets.tools_template if self._reader else self.assets.template
        if not template:
            raise misfit(
                model,
                "chat",
                f"it has no chat template; set models.{model.name}.chat_template, or a tokenizer "
                "that has one, or use /v1/completions",
            )
        if self._reader and "tools" not in template.program.variables:
            raise refusal(
                "tools",
                f'cannot be honoured: the chat template of model "{model.name}" does not read '
                f"them; name one that does, or set models.{model.name}.tools to ignore",
            )
        free = template.program.variables - template.own_names
        for name in sorted(self._variables.keys() - free):
            param = f"{_VARIABLES}.{name[:80]}"
            if name in template.own_names:
                raise refusal(param, "is set by the gateway; leave it out")
            if close := difflib.get_close_matches(name[:80], free, 1, 0.85):
                raise refusal(param, f"is not in the template; did you mean {quoted(close[0])}?")
        return template

    @property
    def held(self) -> int:
        return super().held + (self._reader.size if self._reader else 0)

    def shown(self, text: str, last: bool = False) -> str:
        if not self._reader:
            return text
        reasoning, text = self._reasoning.split(text, last)  # a call in there is only a draft
        text = reasoning + self._reader.add(text)
        if last:
            rest, calls = self._reader.end()
            text += rest
            self._calls = [
                {"id": tools.new_call_id(), "type": "function", "function": call._asdict()}
                for call in calls[: self._tools.most_calls]
            ]
        return text

    def finish_reason(self) -> str:
        if (reason := super().finish_reason()) == "length":
            return reason
        if self._tools.required and not self._calls:
            raise ModelError(
                f'model "{self._name}" wrote no tool call, though "tool_choice" requires one; '
                "check that its engine has guided decoding switched on"
            )
        return "tool_calls" if self._calls else reason

    def choice(self, text: str) -> dict[str, Any]:
        message = {"role": "assistant", "content": text, "refusal": None}
        calls = {"content": text or None, "tool_calls": self._calls} if self._calls else {}
        return {"message": message | calls}

    def delta(self, text: str, first: bool) -> dict[str, Any]:
        if first:
            return {"delta": {"role": "assistant", "content": text}}
        return {"delta": {"content": text} if text else {}}

    def last_chunks(self) -> list[Encoded]:
        calls = [{"index": index, **call} for index, call in enumerate(self._calls)]
        chunks = [self.chunk_of({"delta": {"tool_calls": [call]}}) for call in calls]
        return chunks + super().last_chunks()
