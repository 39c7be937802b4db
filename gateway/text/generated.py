"""Turns the chunks that a model writes into the text that its caller should see. No I/O."""

import codecs
from collections.abc import Sequence
from os.path import commonprefix

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class GeneratedText:
    """The result is the same wherever the chunks were divided.

    Text is held back while it may be the start of a character, of a stop string, or of one of
    `echoes`, the forms in which the model may repeat the prompt.
    """

    def __init__(self, stops: Sequence[str], echoes: Sequence[str] = ()) -> None:
        self.stopped = False
        self.written = ""  # by the last chunk, after any echo and with any stop string
        self._decoder = _Utf8Decoder(errors="replace")
        self._stops = stops
        self._echoes = sorted(filter(None, echoes), key=len, reverse=True)
        self._start: list[str] = []  # what has matched an echo so far
        self._matched = 0
        self._held = ""

    def add(self, chunk: bytes, last: bool = False) -> str:
        """The text that is now certain."""
        text = "" if self.stopped else self._decoder.decode(chunk, last)
        self.written = text = self._after_echo(text, last) if self._echoes else text
        return self._before_stop(self._held + text, last) if self._stops else text

    def _after_echo(self, text: str, last: bool) -> str:
        at, self._matched = self._matched, self._matched + len(text)
        self._start.append(text)
        self._echoes = [e for e in self._echoes if text.startswith(e[at : self._matched])]
        if last:
            self._echoes = [echo for echo in self._echoes if len(echo) <= self._matched]
        if self._echoes and len(self._echoes[0]) > self._matched:
            return ""
        rest = "".join(self._start)[len(self._echoes[0]) if self._echoes else 0 :]
        self._echoes, self._start = [], []
        return rest

    def _before_stop(self, text: str, last: bool) -> str:
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]  # the one that was complete first
        end = len(text) if last else min([_open_end(text, stop) for stop in self._stops])
        self._held = text[end:]
        return text[:end]


def _open_end(text: str, stop: str) -> int:
    """From where the text may be the start of `stop`. Its length, if from nowhere."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at


class GrowingText:
    """For a model whose every response holds the whole text so far. It gives what is new.

    The model may yet rewrite the end of its text: an unfinished character, or the space before a
    punctuation mark. So that end is held back.
    """

    def __init__(self, at_the_end: bool) -> None:
        """`at_the_end` gives only the last text, which is right whatever was rewritten."""
        self._at_the_end = at_the_end
        self.latest = b""
        self._given = ""

    def add(self, whole: bytes) -> bytes:
        self.latest = whole or self.latest  # a last response may hold only the finish reason
        if self._at_the_end:
            return b""
        return self._new(self.latest.decode(errors="replace").rstrip("\ufffd '"))

    def end(self) -> bytes:
        return self._new(self.latest.decode(errors="replace"))

    def _new(self, text: str) -> bytes:
        if self._given.startswith(text):
            return b""
        # What a caller has been sent cannot be taken back.
        same, self._given = self._given, text
        if not text.startswith(same):
            same = commonprefix([same, text])  # noqa: RUF071 (these are not paths)
        return text[len(same) :].encode()
