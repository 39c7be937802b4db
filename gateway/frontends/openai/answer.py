"""Reads a generator's responses: its text, its counts of tokens, and why it ended. No I/O."""

from typing import TYPE_CHECKING

from gateway.errors import ModelError
from gateway.tensors.tensor import BYTES, FLOATS, Reply, Tensor
from gateway.text.generated import GeneratedText, GrowingText

if TYPE_CHECKING:
    from gateway.text.tokenizer import Tokenizer

_MAX_KEPT = 2**21  # characters of a stream, for the tokenizer to count at its end
_STILL_WRITING = (b"", b"none", b"null", b"not_finished")
_GAVE_UP = (b"abort", b"error", b"timeout", b"cancelled")
_BYTES_PER_TOKEN = 4


class Answer:
    prompt_tokens: int | None = None  # as the model counts them
    tokens: int | None = None  # None where neither the model nor a tokenizer tells

    def __init__(
        self,
        model: str,
        text: GeneratedText,
        growing: GrowingText | None,
        tokenizer: "Tokenizer | None",
        by_token: bool,  # there is a response for each token
    ) -> None:
        self._model, self._text, self._growing = model, text, growing
        self._tokenizer, self._by_token = tokenizer, by_token
        self._responses = self._characters = self._estimate = 0
        self._responses_to_last_text = 0  # a stream may end with one that is no token
        self._reason: bytes | None = None
        self._kept: list[str] = []

    @property
    def stopped(self) -> bool:
        return self._text.stopped

    @property
    def held(self) -> int:
        """The bytes that are kept until the end."""
        return len(self._growing.latest) if self._growing else 0

    def add(self, reply: Reply) -> str:
        """The text that is now certain."""
        chunk = b""
        for tensor in reply.outputs:
            if not tensor.count:
                continue
            if tensor.name == "text_output":
                chunk = self._first_text(tensor)
                # Where the model counts, its count covers the tokens that have no text.
                self._responses += bool(chunk) or self.tokens is None
            elif tensor.name == "num_output_tokens":  # those of this response
                self.tokens = (self.tokens or 0) + self._number(tensor)
            elif tensor.name == "num_input_tokens" and not self.prompt_tokens:
                self.prompt_tokens = self._number(tensor)
            elif tensor.name == "finish_reason":
                reason = self._first_text(tensor).lower()
                self._reason = self._reason if reason in _STILL_WRITING else reason
        if chunk and not (self._growing and chunk == self._growing.latest):
            self._responses_to_last_text = self._responses
        return self._add(self._growing.add(chunk) if self._growing else chunk)

    def end(self) -> str:
        """The text that was still held back, once the model has ended."""
        text = self._add(self._growing.end() if self._growing else b"", last=True)
        if self._reason in _GAVE_UP and not self.stopped:
            raise ModelError(f'model "{self._model}" gave up before its answer was whole; retry')
        return text

    def _add(self, chunk: bytes, last: bool = False) -> str:
        text = self._text.add(chunk, last)
        written = self._text.written
        self._characters += len(written)
        if not (self._tokenizer or self._by_token):
            self._estimate += max(len(written.split()), len(written.encode()) // _BYTES_PER_TOKEN)
        elif self._tokenizer and self.tokens is None and self._characters < _MAX_KEPT:
            self._kept.append(written)
        return text

    def _first_text(self, tensor: Tensor) -> bytes:
        data = tensor.data()
        if tensor.datatype == BYTES and len(data) >= 4:
            start, end = 4, 4 + int.from_bytes(data[:4], "little")
            if end <= len(data):
                return bytes(data[start:end])
        raise ModelError(f'output "{tensor.name}" of model "{self._model}" is not text')

    def _number(self, tensor: Tensor) -> int:
        if tensor.datatype == BYTES or tensor.datatype in FLOATS:
            raise ModelError(f'output "{tensor.name}" of model "{self._model}" is not a count')
        first = tensor.data()[: tensor.size // tensor.count]  # numpy takes several times as long
        return max(int.from_bytes(first, "little", signed=tensor.datatype[0] == "I"), 0)

    @property
    def uncounted(self) -> int:
        """The characters that `count` would tokenize."""
        return self._characters if self._kept else 0

    def count(self) -> None:
        """Where the model has not counted its tokens, the tokenizer does."""
        text = "".join(self._kept)
        if self._tokenizer and self.tokens is None and len(text) == self._characters:
            self.tokens = self._tokenizer.count(text)
        self._kept = []

    def was_cut(self, max_tokens: int | None, room: int) -> bool:
        """`room` is what the model's own limit left for the answer."""
        if self.stopped or self._reason:
            return self._reason == b"length" and not self.stopped
        # Text that is tokenized again can have fewer tokens than the model wrote.
        counted = self._estimate if self.tokens is None else self.tokens
        written = max(counted, self._responses_to_last_text * self._by_token)
        # An answer that went past the stated limit was not cut by it.
        return max_tokens is not None and (written >= max_tokens or written == room)
