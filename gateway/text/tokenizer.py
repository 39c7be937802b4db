"""A Hugging Face tokenizer. Importing this module needs the extra `text`."""

import bisect
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import tokenizers
from tokenizers import Truncation

from gateway.errors import SetupError
from gateway.tensors.tensor import Array
from gateway.text import files

# Tokenizing cannot be interrupted, and can take fifty times the text's size in memory.
MAX_CHARACTERS = 2_000_000

Side = Literal["left", "right"]


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: Array
    type_ids: Array


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        text = files.read_text(path)
        try:
            described = tokenizers.Tokenizer.from_str(text)
            padding, truncation = described.padding, described.truncation
            described.padding = described.truncation = None
            self._compiled = described.compile()
        except ValueError as error:
            raise SetupError(f"{path} is not a tokenizer: {error}") from None
        self.special_tokens = files.special_tokens(folder)
        self.limit = files.stated_limit(folder) or (truncation.max_length if truncation else None)
        pad_id = self._compiled.token_to_id(self.special_tokens.get("pad_token", ""))
        self.pad_id = pad_id if pad_id is not None else padding.pad_id if padding else 0
        bos = self.special_tokens.get("bos_token", "")
        adds_it = self._compiled.encode("").ids[:1] == [self._compiled.token_to_id(bos)]
        self._added_bos = bos if adds_it else ""

    def encode(
        self, texts: tuple[str, ...], cut_to: int | None = None, side: Side = "right"
    ) -> Tokens | None:
        """One text or a pair, with special tokens. None if it is too long to try."""
        if max(map(len, texts)) > MAX_CHARACTERS:
            if not cut_to:
                return None
            kept = slice(MAX_CHARACTERS) if side == "right" else slice(-MAX_CHARACTERS, None)
            texts = tuple(text[kept] for text in texts)
        truncation = Truncation(cut_to, direction=side) if cut_to else None
        found = self._compiled.encode(texts if len(texts) > 1 else texts[0], truncation=truncation)
        return Tokens(np.array(found.ids, np.int32), np.array(found.type_ids, np.int8))

    def count(self, text: str, special: bool = True) -> int | None:
        """None if the text is too long to try."""
        if len(text) > MAX_CHARACTERS:
            return None
        return len(self._compiled.encode(text, add_special_tokens=special))

    def overhead(self, texts: int) -> int:
        """The special tokens that are added to one text, or to a pair."""
        return len(self._compiled.encode(("", "") if texts > 1 else ""))

    def cut(self, text: str, limit: int) -> str:
        """The start of the text, with at most `limit` tokens."""

        def tokens(characters: int) -> int:
            return len(self._compiled.encode(text[:characters], add_special_tokens=False))

        most, end = min(len(text), MAX_CHARACTERS), 8 * limit
        while tokens(end := min(end, most)) <= limit:
            if end == most:
                return text[:most]
            end *= 4
        return text[: bisect.bisect_right(range(1, end), limit, key=tokens)]

    def without_added_bos(self, prompt: str) -> str:
        """The model tokenizes a prompt, so it would read that token twice."""
        return prompt.removeprefix(self._added_bos)

    def round_trip(self, text: str) -> str:
        """The text as a model writes it back, without its special tokens."""
        return self._compiled.decode(self._compiled.encode(text[:MAX_CHARACTERS]))
