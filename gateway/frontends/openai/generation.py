"""What completions and chat share: one prompt goes in, and text comes back in chunks."""

import time
from abc import abstractmethod
from typing import Any, ClassVar

import orjson

from gateway.config.settings import Settings
from gateway.config.text import TextOfModel
from gateway.errors import ModelError
from gateway.frontends.openai import sampling
from gateway.frontends.openai.body import INT32_MAX, Body, refusal
from gateway.frontends.openai.codec import TOKENIZING, TextCodec
from gateway.frontends.openai.errors import BadParameter
from gateway.frontends.openai.signatures import check_generator
from gateway.pipeline.codec import Encoded
from gateway.tensors.model import Model
from gateway.tensors.offload import require_thread
from gateway.tensors.tensor import BYTES, FLOATS, Array, Reply, Request, Tensor
from gateway.text.generated import GeneratedText
from gateway.text.long_text import Text
from gateway.text.tokens import MAX_CHARACTERS, join

# The first line changes the answer or its form. The rest is OpenAI's bookkeeping.
FIELDS = {"model", "stream", "stream_options", *sampling.FIELDS}
FIELDS |= {"user", "metadata", "store", "service_tier", "safety_identifier"}
FIELDS |= {"prompt_cache_key", "prompt_cache_retention"}

_MAX_KEPT = 2**21  # characters of a stream, for the tokenizer to count at its end
_STILL_WRITING = (b"", b"none", b"null")


class GenerationCodec(TextCodec):
    """`encode` gives each response's text, bare. The route puts it in a chunk or a whole reply."""

    route: ClassVar[str]
    field: ClassVar[str]  # that holds the prompt
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # the names of a whole reply, and of a chunk
    default_max_tokens: ClassVar[int]

    def __init__(self, body: Body, size: int, settings: Settings) -> None:
        super().__init__(body, size, settings)
        self.streams = body.flag("stream")
        known, given = ("include_usage", "include_obfuscation"), body.get("stream_options")
        options = Body({} if given is None else given, known, {}, "stream_options")
        self.include_usage = options.flag("include_usage")
        self._sampling = sampling.Sampling.read(body)
        self._responses = self._characters = 0
        self._responses_to_last_text = 0  # a stream may end with one that is no token
        self._model_counted_prompt = False
        self._reason: bytes | None = None
        self._kept: list[str] = []

    @abstractmethod
    def prompt(self, model: Model) -> Text: ...

    @abstractmethod
    def choice(self, text: str) -> dict[str, Any]:
        """The fields that hold the text of a whole reply."""

    @abstractmethod
    def delta(self, text: str, first: bool) -> dict[str, Any]:
        """The fields that hold the text of a chunk."""

    def bind(self, model: Model, text: TextOfModel) -> None:
        check_generator(model, text, self.route)

    def decode(self, model: Model, request_id: str) -> Request:
        if self.assets.tokenizer or self.assets.template:
            require_thread()
        prompt = self.prompt(model)
        ids, limit = self._tokenize(model, prompt), self.assets.limit
        prompt = str(prompt)
        self._room = room = limit - (self.prompt_tokens or 0) if limit else INT32_MAX
        max_tokens = self._sampling.max_tokens or min(self.default_max_tokens, room)
        self._max_tokens = max_tokens if sampling.takes_max_tokens(model) else None
        may_echo = "exclude_input_in_output" not in model.inputs
        tells_length = "finish_reason" in model.outputs or "num_output_tokens" in model.outputs
        # A stream has one response for each token, and vLLM's never holds the prompt.
        if sampling.is_vllm(model):
            stream = self.streams or may_echo or not tells_length
        else:  # TensorRT-LLM decodes a stream token by token, so its whole text is the better one
            stream = self.streams or not (tells_length or self.assets.tokenizer)
        self._by_token = stream = stream and model.decoupled and "stream" in model.inputs
        echoes = []
        if may_echo and not (stream and sampling.is_vllm(model)):
            tokenizer = self.assets.tokenizer
            echoes = [prompt, tokenizer.decode(ids) if tokenizer and ids is not None else ""]
        self.text = GeneratedText(self._sampling.stops, echoes)
        self._version = model.version
        self._name, self._id, self._created = model.name, request_id, int(time.time())
        inputs = sampling.inputs_of(model, prompt, self._sampling, max_tokens, stream)
        return Request(inputs, {name: {} for name in sampling.outputs_of(model)}, id=request_id)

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

    def too_long(self, model: Model, length: str) -> BadParameter:
        return refusal(
            self.field,
            f'has {length}, and the limit of model "{model.name}" is {self.assets.limit} tokens, '
            "the answer included; shorten it",
        )

    def encode_work(self, reply: Reply) -> int:
        return reply.size

    def encode(self, reply: Reply) -> Encoded:
        self._version, chunk = reply.version or self._version, b""
        for tensor in reply.outputs:
            if not tensor.count:
                continue
            if tensor.name == "text_output":
                chunk = self._first_text(tensor)
                # Where the model counts, its count covers the tokens that have no text.
                self._responses += bool(chunk) or self.completion_tokens is None
            elif tensor.name == "num_output_tokens":  # those of this response
                self.completion_tokens = (self.completion_tokens or 0) + self._number(tensor)
            elif tensor.name == "num_input_tokens" and not self._model_counted_prompt:
                if count := self._number(tensor):
                    self.prompt_tokens, self._model_counted_prompt = count, True
            elif tensor.name == "finish_reason":
                reason = self._first_text(tensor).lower()
                self._reason = self._reason if reason in _STILL_WRITING else reason
        if chunk:
            self._responses_to_last_text = self._responses
        return Encoded([self._add(chunk).encode()])

    def _add(self, chunk: bytes, last: bool = False) -> str:
        text = self.text.add(chunk, last)
        self._characters += len(self.text.written)
        if (
            self.assets.tokenizer
            and self.completion_tokens is None
            and self._characters < _MAX_KEPT
        ):
            self._kept.append(self.text.written)
        return text

    def _first_text(self, tensor: Tensor) -> bytes:
        data = tensor.data()
        if tensor.datatype == BYTES and len(data) >= 4:
            start, end = 4, 4 + int.from_bytes(data[:4], "little")
            if end <= len(data):
                return bytes(data[start:end])
        raise ModelError(f'output "{tensor.name}" of model "{self._name}" is not text')

    def _number(self, tensor: Tensor) -> int:
        if tensor.datatype == BYTES or tensor.datatype in FLOATS:
            raise ModelError(f'output "{tensor.name}" of model "{self._name}" is not a count')
        first = tensor.data()[: tensor.size // tensor.count]  # numpy takes several times as long
        return max(int.from_bytes(first, "little", signed=tensor.datatype[0] == "I"), 0)

    def end(self) -> str:
        """The text that was still held back, once the model has ended."""
        if self._reason in (b"abort", b"error") and not self.text.stopped:
            raise ModelError(f'model "{self._name}" gave up before its answer was whole; retry')
        return self._add(b"", last=True)

    @property
    def counting_work(self) -> int:
        return TOKENIZING * self._characters if self._kept else 0

    def count_completion(self) -> None:
        """Where the model has not counted its tokens, the tokenizer does."""
        require_thread()
        tokenizer, text = self.assets.tokenizer, "".join(self._kept)
        if tokenizer and self.completion_tokens is None and len(text) == self._characters:
            self.completion_tokens = tokenizer.count(text)
        self._kept = []

    def finish_reason(self) -> str | None:
        """None if nothing shows it."""
        if self.text.stopped or self._reason:
            return "length" if self._reason == b"length" and not self.text.stopped else "stop"
        if not self._max_tokens:
            return "stop"
        # Text that is tokenized again can have fewer tokens than the model wrote.
        written = max(self.completion_tokens or 0, self._responses_to_last_text * self._by_token)
        # An answer that went past the stated limit was not cut by it.
        if written >= self._max_tokens or written == self._room:
            return "length"
        known = self.completion_tokens is not None or self._by_token
        return "stop" if known or 4 * self._characters < self._max_tokens else None

    def whole(self, text: str) -> Encoded:
        choice = {"index": 0, **self.choice(text), "logprobs": None}
        choice["finish_reason"] = self.finish_reason()
        return Encoded([self._document(self.objects[0], [choice], self._usage())])

    def chunk(self, text: str, first: bool = False, last: bool = False) -> Encoded:
        choice = {"index": 0, **self.delta(text, first), "logprobs": None}
        choice["finish_reason"] = self.finish_reason() if last else None
        return Encoded([self._document(self.objects[1], [choice], None)])

    def usage_chunk(self) -> Encoded | None:
        usage = self._usage() if self.include_usage else None
        return Encoded([self._document(self.objects[1], [], usage)]) if usage else None

    def _usage(self) -> dict[str, int] | None:
        prompt, completion = self.prompt_tokens, self.completion_tokens
        if prompt is None or completion is None:
            return None
        total = prompt + completion
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}

    def _document(self, kind: str, choices: list[Any], usage: dict[str, int] | None) -> bytes:
        document = {
            "id": self.id_prefix + self._id,
            "object": kind,
            "created": self._created,
            "model": self._name,
            "version": self._version,
            "choices": choices,
        }
        return orjson.dumps(document | {"usage": usage} if usage else document)
