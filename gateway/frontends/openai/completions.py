"""The formats of POST /v1/completions and /v1/chat/completions."""

import contextlib
from typing import TYPE_CHECKING, Any

from gateway.config.settings import Settings
from gateway.errors import InvalidRequest
from gateway.frontends.openai.body import Body, Unsupported, holds_token_ids, read_text, refusal
from gateway.frontends.openai.errors import BadParameter
from gateway.frontends.openai.generation import FIELDS, GenerationCodec
from gateway.frontends.openai.messages import read_messages
from gateway.frontends.openai.signatures import misfit
from gateway.runtime.executor import INLINE_BYTES
from gateway.tensors.model import Model
from gateway.text.long_text import Text, tail
from gateway.text.tokens import MAX_CHARACTERS

if TYPE_CHECKING:
    from gateway.text.template import ChatTemplate

_UNSUPPORTED: Unsupported = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "modalities": (["text"],),
    **dict.fromkeys(["audio", "prediction", "reasoning_effort", "verbosity"], ()),
    "web_search_options": (),
}
_COMPLETION_FIELDS = {*FIELDS, "prompt"}
_CHAT_FIELDS = {*FIELDS, "messages"}


class CompletionCodec(GenerationCodec):
    route = "completions"
    field = "prompt"
    id_prefix = "cmpl-"
    objects = "text_completion", "text_completion"
    default_max_tokens = 16  # as at OpenAI

    def __init__(self, document: Any, size: int, settings: Settings) -> None:
        body = Body(document, _COMPLETION_FIELDS, _UNSUPPORTED)
        super().__init__(body, size, settings)
        given = body.require("prompt")
        if holds_token_ids(given):
            raise body.refusal("prompt", "holds token ids, and the model takes text; send a string")
        if type(given) is list and len(given) != 1:
            raise body.refusal(
                "prompt",
                f"is a list of {len(given)}; send one prompt in each request. With LangChain, "
                "use OpenAI(batch_size=1)",
            )
        self._prompt = read_text(given[0] if type(given) is list else given, "prompt")
        if not self._prompt:
            raise body.refusal("prompt", "is empty; send some text")

    def prompt(self, model: Model) -> Text:
        return self._prompt

    def choice(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def delta(self, text: str, first: bool) -> dict[str, Any]:
        return {"text": text}


class ChatCodec(GenerationCodec):
    route = "chat"
    field = "messages"
    id_prefix = "chatcmpl-"
    objects = "chat.completion", "chat.completion.chunk"
    default_max_tokens = 4096  # both backends need a number, and vLLM's own is 16

    def __init__(self, document: Any, size: int, settings: Settings) -> None:
        body = Body(document, _CHAT_FIELDS, _UNSUPPORTED)
        super().__init__(body, size, settings)
        self._messages = read_messages(body)

    def tokenizing_work(self, size: int) -> int:
        """A template is someone else's code, so it always runs in a thread."""
        return max(super().tokenizing_work(size), INLINE_BYTES)

    def prompt(self, model: Model) -> str:
        tokenizer, template = self.assets.tokenizer, self.assets.template
        if not template:
            raise misfit(
                model,
                "chat",
                f"it has no chat template; set models.{model.name}.chat_template, or a tokenizer "
                "that has one, or use /v1/completions",
            )
        most = largest = int(self.settings.limits.max_body_bytes)
        if tokenizer and self.assets.limit:
            most = min(most, MAX_CHARACTERS + len(tokenizer.added_bos))
        try:
            prompt = None if self._is_far_over(template, most) else self._render(template, most)
        except InvalidRequest as error:
            raise BadParameter("messages", error.message) from None
        if prompt is None and most < largest:
            raise self.too_long(model, f"more than {MAX_CHARACTERS} characters")
        if prompt is None:
            problem = f"makes a prompt of more than {most} characters (limits.max_body_bytes)"
            raise refusal("messages", f"{problem}; shorten it")
        return prompt.removeprefix(tokenizer.added_bos) if tokenizer else prompt

    def _render(self, template: "ChatTemplate", most: int, share: float = 1) -> str | None:
        """With the last `share` of each message's content."""
        messages = []
        for message in self._messages:
            content = tail(message["content"], int(len(message["content"]) * share))
            messages.append(
                {key: str(text) for key, text in (message | {"content": content}).items()}
            )
        return template.render(messages, most)

    def _is_far_over(self, template: "ChatTemplate", most: int) -> bool:
        """Tries the end of each message, since a template copies what it gets several times.

        The messages' length does not tell: it may drop some, or the reasoning at their start.
        """
        size = sum(len(message["content"]) for message in self._messages)
        with contextlib.suppress(InvalidRequest):  # it may accept the whole messages
            return size > 2 * most and self._render(template, most, 2 * most / size) is None
        return False

    def choice(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def delta(self, text: str, first: bool) -> dict[str, Any]:
        if first:
            return {"delta": {"role": "assistant", "content": text}}
        return {"delta": {"content": text} if text else {}}
