"""What completions and chat share: one prompt goes in, and text comes back in chunks."""

import time
from abc import abstractmethod
from typing import Any, ClassVar

import orjson

from gateway.config.settings import Settings
from gateway.config.text import TextOfModel
from gateway.errors import GatewayError, InvalidRequest, ModelError
from gateway.frontends.openai import sampling
from gateway.frontends.openai.answer import Answer
from gateway.frontends.openai.body import BOOKKEEPING, INT32_MAX, Body, refusal
from gateway.frontends.openai.codec import TOKENIZING, TextCodec
from gateway.frontends.openai.errors import ContextLengthExceeded
from gateway.frontends.openai.signatures import check_generator
from gateway.frontends.openai.structured import Values
from gateway.frontends.openai.tools import read_response_format
from gateway.pipeline.codec import Encoded
from gateway.tensors.model import Model
from gateway.tensors.offload import require_thread
from gateway.tensors.tensor import Array, Reply, Request
from gateway.text.engines import engine_of
from gateway.text.engines.engine import REPORTS, Engine, Generation
from gateway.text.generated import GeneratedText, GrowingText
from gateway.text.long_text import Text
from gateway.text.tokens import MAX_CHARACTERS, join

FIELDS = {"model", "stream", "stream_options", "response_format", *sampling.FIELDS, *BOOKKEEPING}

_STREAM_OPTIONS = ("include_usage", "include_obfuscation", "continuous_usage_stats")
_ON_SPANS = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "seed")


class GenerationCodec(TextCodec):
    """`encode` gives each response's text, bare. The route puts it in a chunk or a whole reply."""

    route: ClassVar[str]
    field: ClassVar[str]  # that holds the prompt
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # the names of a whole reply, and of a chunk
    default_max_tokens: ClassVar[int]

    engine: Engine | None = None
    answer: Answer
    keeps_special_tokens = False
    _finish_reason: str | None = None

    def __init__(self, body: Body, size: int, settings: Settings) -> None:
        super().__init__(body, size, settings)
        self.streams = body.flag("stream")
        given = body.get("stream_options")
        options = Body({} if given is None else given, _STREAM_OPTIONS, {}, "stream_options")
        self.include_usage = options.flag("include_usage")
        self._sampling = sampling.Sampling.read(body)
        self.values = Values()
        self.response_schema = read_response_format(body, self.values)

    @abstractmethod
    def prompt(self, model: Model) -> Text: ...

    @abstractmethod
    def choice(self, text: str) -> dict[str, Any]:
        """The fields that hold the text of a whole reply."""

    @abstractmethod
    def delta(self, text: str, first: bool) -> dict[str, Any]:
        """The fields that hold the text of a chunk."""

    def schema(self) -> tuple[dict[str, Any] | None, str]:
        """That the answer must fit, with the field that asks for it."""
        return self.response_schema, "response_format"

    def bind(self, model: Model, text: TextOfModel) -> None:
        check_generator(model, text, self.route)

    def decode(self, model: Model, request_id: str) -> Request:
        tokenizer, limit = self.assets.tokenizer, self.assets.limit
        if tokenizer or self.assets.template:
            require_thread()
        self.engine = engine = engine_of(model)
        schema, asked_by = self.schema()
        if schema is not None and not engine.enforces_schemas:
            problem = f'cannot be honoured: model "{model.name}" has no input to enforce it'
            raise refusal(asked_by, f"{problem}; leave it out")
        prompt = self.prompt(model)
        ids = self._tokenize(model, prompt)
        prompt = str(prompt)
        self._room = limit - (self.prompt_tokens or 0) if limit else INT32_MAX
        max_tokens = self._sampling.max_tokens or min(self.default_max_tokens, self._room)
        self._max_tokens = max_tokens if engine.takes_max_tokens else None
        stream, stops, echoes = self._streams_from(engine), self._sampling.stops, []
        if engine.may_echo(stream):
            echoes = [prompt, tokenizer.decode(ids) if tokenizer and ids is not None else ""]
        waits = not (self.streams or stops)  # a stop string must end the generation at once
        growing = GrowingText(waits) if stream and engine.repeats_itself else None
        self.answer = Answer(model.name, GeneratedText(stops, echoes), growing, tokenizer, stream)
        self._version = model.version
        self._name, self._id, self._created = model.name, request_id, int(time.time())
        values, special = self._sampling.values, self.keeps_special_tokens
        generation = Generation(prompt, max_tokens, values, stops, stream, schema, special)
        outputs = [name for name in ("text_output", *REPORTS) if name in model.outputs]
        inputs = self._sampling.tensors(engine, generation)
        return Request(inputs, {name: {} for name in outputs}, id=request_id)

    def _streams_from(self, engine: Engine) -> bool:
        """Wherever the text is the same: an engine that is silent for long would seem to hang."""
        if engine.decodes_tokens_alone:
            tokenizer = self.assets.tokenizer
            if not self.streams or (tokenizer and tokenizer.strips_a_space):
                return False
        return engine.can_stream

    def _tokenize(self, model: Model, prompt: Text) -> Array | None:
        """Counts the prompt's tokens, and refuses it if it leaves no room for an answer."""
        tokenizer, limit = self.assets.tokenizer, self.assets.limit
        self.prompt_tokens = None
        if not tokenizer:
            return None
        if limit and tokenizer.is_far_over(prompt, limit):
            raise self.too_long(model, f"{len(prompt)} characters")
        row = tokenizer.single.fill(tokenizer.encode(prompt))
        if limit and row.count >= limit:
            raise self.too_long(model, f"{row.count} tokens")
        if len(prompt) <= MAX_CHARACTERS:
            self.prompt_tokens = row.count
        return join([row])[0]

    def too_long(self, model: Model, length: str) -> ContextLengthExceeded:
        return ContextLengthExceeded(
            self.field,
            f'"{self.field}" has {length}, and the limit of model "{model.name}" is '
            f"{self.assets.limit} tokens, the answer included",
        )

    def as_callers_fault(self, error: GatewayError) -> GatewayError:
        """Engines report a prompt that is too long as their own failure."""
        # The error of a shared batch may be about another caller's prompt.
        is_own = isinstance(error, ModelError | InvalidRequest) and not error.shared
        text = error.detail or error.message
        if is_own and self.engine and self.engine.too_long.search(text[-8000:]):
            return ContextLengthExceeded(self.field, error.message)
        return error

    def encode_work(self, reply: Reply) -> int:
        return reply.size

    def encode(self, reply: Reply) -> Encoded:
        self._version, answer = reply.version or self._version, self.answer
        text = self.shown(answer.add(reply))
        self.prompt_tokens = answer.prompt_tokens or self.prompt_tokens
        self.completion_tokens = answer.tokens
        return Encoded([text.encode()])

    def shown(self, text: str, last: bool = False) -> str:
        """What the caller now gets, of the text that the model has added."""
        return text

    @property
    def held(self) -> int:
        """The size of what is kept from the caller until the end."""
        return self.answer.held

    @property
    def ending_work(self) -> int:
        return TOKENIZING * (self.answer.uncounted + self.held)

    def end(self) -> str:
        """The text that was still held back, once the model has ended."""
        require_thread()
        text = self.shown(self.answer.end(), last=True)
        self.count_completion()
        self._finish_reason = self.finish_reason()
        return text

    def count_completion(self) -> None:
        require_thread()
        self.answer.count()
        self.completion_tokens = self.answer.tokens

    def finish_reason(self) -> str:
        return "length" if self.answer.was_cut(self._max_tokens, self._room) else "stop"

    def whole(self, text: str) -> Encoded:
        return self._document(self.objects[0], self.choice(text), self._finish_reason, True)

    def chunk(self, text: str, first: bool) -> Encoded:
        return self.chunk_of(self.delta(text, first))

    def chunk_of(self, fields: dict[str, Any], finish_reason: str | None = None) -> Encoded:
        return self._document(self.objects[1], fields, finish_reason, False)

    def last_chunks(self) -> list[Encoded]:
        chunks = [self.chunk_of(self.delta("", False), self._finish_reason)]
        return chunks + [self._document(self.objects[1], None, None, True)] * self.include_usage

    def _document(
        self, kind: str, fields: dict[str, Any] | None, finish_reason: str | None, usage: bool
    ) -> Encoded:
        choice = {"index": 0, **(fields or {}), "logprobs": None, "finish_reason": finish_reason}
        document: dict[str, Any] = {
            "id": self.id_prefix + self._id,
            "object": kind,
            "created": self._created,
            "model": self._name,
            "version": self._version,
            "choices": [choice] if fields else [],
        }
        if usage:
            prompt, completion = self.prompt_tokens or 0, self.completion_tokens or 0
            document["usage"] = {
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
            }
        return Encoded([orjson.dumps(document)])

    def span_attributes(self) -> dict[str, object]:
        values, found = self._sampling.values, super().span_attributes()
        found |= {f"request.{name}": values[name] for name in _ON_SPANS if name in values}
        found |= {"request.max_tokens": self._sampling.max_tokens, "request.stream": self.streams}
        found["output.type"] = None if self.response_schema is None else "json"
        if self._finish_reason:
            found["response.id"] = self.id_prefix + self._id
            found["response.finish_reasons"] = [self._finish_reason]
        return found
