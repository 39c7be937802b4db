"""Keeps a caller's text from being read as a model's control tokens. No I/O.

The engine tokenizes the prompt, so a zero-width space goes after a token's first character.
"""

import itertools
import re
from collections.abc import Collection, Iterable
from typing import Any

from gateway.errors import InvalidRequest
from gateway.tensors.offload import stop_if_abandoned

BREAK = "\u200b"
MAX_TOKENS = 100_000  # in one text

_LONGEST = 64  # characters of a token that are compared
_SLICE = 2**15  # a search holds the GIL


class Escaper:
    def __init__(
        self, tokens: Iterable[str], deleted: Collection[str] = (), tags: Iterable[str] = ()
    ) -> None:
        """A template can also make a token: by deleting a string, or by writing a key as a tag."""
        known = {token.strip()[:_LONGEST] for token in tokens if len(token.strip()) > 1}
        self._starts = {token[:end] for token in known for end in range(1, len(token))}
        self._firsts = re.compile("|".join({re.escape(token[0]) for token in known}) or "(?!)")
        self._tags = tuple(tags)
        gap = "|".join(map(re.escape, deleted))
        gap = gap and rf"|[^\s<>\[\]]{{0,{_LONGEST}}}?(?:{gap})"
        choices = [
            f"{re.escape(first)}(?={_any_of([token[1:] for token in group])}{gap})"
            for first, group in itertools.groupby(sorted(known), key=lambda token: token[0])
        ]
        self._pattern = re.compile("|".join(choices) or "(?!)")
        self._reach = _LONGEST + max(map(len, deleted), default=0) + 1

    def text(self, text: str, followed: bool = False) -> str:
        """A text that is `followed` by another must not begin a token that the other can end."""
        cuts: list[int] = []
        for start in range(0, len(text), _SLICE):
            stop_if_abandoned()
            found = self._pattern.finditer(text, start, start + _SLICE + self._reach)
            cuts += [each.end() for each in found if each.end() <= start + _SLICE]
            if len(cuts) > MAX_TOKENS:
                raise InvalidRequest(
                    f"a text holds over {MAX_TOKENS} of the model's control tokens; remove some"
                )
        if followed:
            end = len(text.rstrip())  # as templates trim it
            firsts = self._firsts.finditer(text, max(end - _LONGEST, 0), end)
            if any(text[each.start() : end] in self._starts for each in firsts):
                cuts.append(end)
        spans = itertools.pairwise([0, *cuts, len(text)])
        return BREAK.join([text[start:end] for start, end in spans]) if cuts else text

    def value(self, value: Any) -> Any:
        """Every string in a JSON value."""
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if not isinstance(value, str):
            return value
        head = value[:_LONGEST]
        is_tag = f"<{head}>".startswith(self._tags) or f"</{head}>".startswith(self._tags)
        return BREAK * is_tag + self.text(value, followed=True)


def _any_of(words: list[str]) -> str:
    """A pattern for sorted words, as a tree: a flat one would try a thousand tokens at each `<`."""
    if not words[0]:
        return ""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group])
        for first, group in itertools.groupby(words, key=lambda word: word[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
