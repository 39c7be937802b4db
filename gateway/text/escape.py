"""Keeps a caller's text from being read as a model's control tokens. No I/O.

The engine tokenizes the prompt, so a zero-width space goes after a token's first character.
"""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from gateway.tensors.offload import stop_if_abandoned

BREAK = "\u200b"

_LONGEST = 64  # characters of a token that are compared


class Escaper:
    def __init__(self, tokens: Iterable[str]) -> None:
        known = {token.strip()[:_LONGEST] for token in tokens if len(token.strip()) > 1}
        self._starts = {token[:end] for token in known for end in range(1, len(token))}
        self._firsts = {token[0] for token in known}
        choices = [
            f"{re.escape(first)}(?={_any_of([token[1:] for token in group])})"
            for first, group in itertools.groupby(sorted(known), key=lambda token: token[0])
        ]
        self._pattern = re.compile("|".join(choices) or "(?!)")

    def text(self, text: str, followed: bool = False) -> str:
        """A text that is `followed` by another must not begin a token that the other can end."""
        text = self._pattern.sub(rf"\g<0>{BREAK}", text)
        if followed:
            kept = text.rstrip()  # as templates trim it
            end = kept[-_LONGEST:]
            if any(end[end.rfind(first) :] in self._starts for first in self._firsts):
                return kept + BREAK + text[len(kept) :]
        return text

    def value(self, value: Any) -> Any:
        """Every string in a JSON value."""
        stop_if_abandoned()
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        return self.text(value) if isinstance(value, str) else value


def _any_of(words: list[str]) -> str:
    """A pattern for sorted words, as a tree: a flat one would try a thousand tokens at each `<`."""
    if not words[0]:
        return ""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group])
        for first, group in itertools.groupby(words, key=lambda word: word[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
