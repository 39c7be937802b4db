"""Holds a long text as UTF-8. In a str, one emoji makes every character take four bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

_WIDEST = 4  # bytes of one character


@dataclass(frozen=True, slots=True, repr=False)
class LongText:
    data: bytes
    characters: int

    def __len__(self) -> int:
        return self.characters

    def __str__(self) -> str:
        return self.data.decode()

    def encode(self) -> bytes:
        return self.data


Text = str | LongText


def head(text: Text, characters: int) -> str:
    if isinstance(text, LongText):
        text = text.data[: _WIDEST * characters].decode(errors="ignore")
    return text[:characters]


def tail(text: Text, characters: int) -> str:
    if isinstance(text, LongText):
        text = text.data[max(len(text.data) - _WIDEST * characters, 0) :].decode(errors="ignore")
    return text[max(len(text) - characters, 0) :]


def join_lines(texts: Sequence[Text]) -> Text:
    if not any(isinstance(text, LongText) for text in texts):
        return "\n".join(map(str, texts))
    data = b"\n".join([text.encode() for text in texts])
    return LongText(data, sum(map(len, texts)) + len(texts) - 1)
