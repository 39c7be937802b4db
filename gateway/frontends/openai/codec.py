"""What the codecs of all these routes share: the model, its tokenizer, and the tokens counted."""

from abc import abstractmethod
from collections.abc import Awaitable
from typing import ClassVar

from gateway.config.settings import Settings
from gateway.config.text import TextOfModel
from gateway.frontends.openai.body import Body
from gateway.pipeline.codec import Codec
from gateway.tensors.model import Model
from gateway.text.assets import NO_ASSETS, AssetCache

TOKENIZING = 32  # times as slow as parsing JSON, byte for byte

ASSETS = AssetCache()


class TextCodec(Codec):
    operation: ClassVar[str]  # for a span
    version = ""
    decodes_again = True
    assets = NO_ASSETS
    prompt_tokens: int | None = None  # None where neither the model nor a tokenizer tells
    completion_tokens: int | None = None

    def __init__(self, body: Body, size: int, settings: Settings) -> None:
        self.model = self._asked_for = body.model()
        self.settings = settings
        self.decode_work = self._size = size

    def prepare(self, model: Model) -> Awaitable[None] | None:
        """The name may be an alias, so the settings are those of the model that will run."""
        text = self.settings.for_model(model.name)
        if text.tokenizer or text.chat_template:
            return self._load(model, text)
        self.assets = NO_ASSETS
        self.bind(model, text)
        return None

    @abstractmethod
    def bind(self, model: Model, text: TextOfModel) -> None:
        """Raises if the model cannot serve this route."""

    async def _load(self, model: Model, text: TextOfModel) -> None:
        self.assets = await ASSETS.get(model.name, text)
        self.bind(model, text)
        self.decode_work = self.tokenizing_work(self._size)

    def tokenizing_work(self, size: int) -> int:
        return TOKENIZING * size

    def span_attributes(self) -> dict[str, object]:
        """By OpenTelemetry's names after `gen_ai.`. None of them holds a caller's text."""
        return {
            "operation.name": self.operation,
            "provider.name": "triton",
            "request.model": self._asked_for[:256],
            "usage.input_tokens": self.prompt_tokens,
            "usage.output_tokens": self.completion_tokens,
        }
