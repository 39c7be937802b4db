"""The format of POST /v1/completions."""

from typing import Any

from gateway.config.settings import Settings
from gateway.frontends.openai.body import Body, holds_token_ids, read_text
from gateway.frontends.openai.generation import FIELDS, GenerationCodec
from gateway.frontends.openai.sampling import UNSUPPORTED
from gateway.tensors.model import Model
from gateway.text.long_text import Text

_FIELDS = {*FIELDS, "prompt"}
_UNSUPPORTED = {
    **UNSUPPORTED,
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "add_special_tokens": (True,),
}


class CompletionCodec(GenerationCodec):
    route = "completions"
    operation = "text_completion"
    field = "prompt"
    id_prefix = "cmpl-"
    objects = "text_completion", "text_completion"
    default_max_tokens = 16  # as at OpenAI

    def __init__(self, document: Any, size: int, settings: Settings) -> None:
        body = Body(document, _FIELDS, _UNSUPPORTED)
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
