"""Holds a long text as UTF-8. In a str, one emoji makes every character take four bytes."""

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


def prefixed(prefix: str, text: Text) -> Text:
    if prefix and isinstance(text, LongText):
        return LongText(prefix.encode() + text.data, len(prefix) + len(text))
    return prefix + text if isinstance(text, str) else text
