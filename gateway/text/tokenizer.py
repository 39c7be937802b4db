"""A Hugging Face tokenizer. Importing this module needs the extra `text`."""

import bisect
import json
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import Truncation

from gateway.errors import SetupError
from gateway.tensors.offload import stop_if_abandoned
from gateway.tensors.tensor import Array
from gateway.text import files
from gateway.text.long_text import Text, head, tail
from gateway.text.tokens import MAX_CHARACTERS, Layout, Side

# The library's layouts for a tokenizer that has no post-processor.
_PLAIN: dict[str, Any] = {
    "single": [{"seq": "A"}],
    "pair": [{"seq": "A"}, {"seq": "B", "type_id": 1}],
}
# Ordinary text has under 16 characters to a token, and cutting it adds far fewer tokens than this.
_CHARACTERS_PER_TOKEN, _MARGIN = 16, 4096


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
        processor = described.post_processor
        layouts = _PLAIN | (json.loads(processor.__getstate__()) if processor else {})
        self.single, self.pair = Layout(layouts["single"]), Layout(layouts["pair"])
        self.special_tokens = files.special_tokens(folder)
        self.limit = files.stated_limit(folder) or (truncation.max_length if truncation else None)
        pad_id = self._compiled.token_to_id(self.special_tokens.get("pad_token", ""))
        self.pad_id = pad_id if pad_id is not None else padding.pad_id if padding else 0
        bos = self.special_tokens.get("bos_token", "")
        adds_it = self._compiled.encode("").ids[:1] == [self._compiled.token_to_id(bos)]
        # The model tokenizes a prompt, so it would read this twice if the prompt began with it.
        self.added_bos = bos if adds_it else ""

    def encode(self, text: Text, most: int | None = None, side: Side = "right") -> Array:
        """The ids, with no special token added. What is beyond `most` is cut off at `side`.

        So is what is beyond MAX_CHARACTERS.
        """
        text = (head if side == "right" else tail)(text, MAX_CHARACTERS)
        truncation = Truncation(most, direction=side) if most else None
        found = self._compiled.encode(text, add_special_tokens=False, truncation=truncation)
        return np.array(found.ids, np.int32)

    def count(self, text: Text) -> int | None:
        """With no special token added. None if the text is too long to try."""
        if len(text) > MAX_CHARACTERS:
            return None
        return len(self._compiled.encode(str(text), add_special_tokens=False))

    def is_far_over(self, text: Text, limit: int) -> bool:
        """Whether its length or its start shows that the text cannot fit. That costs little."""
        start = _CHARACTERS_PER_TOKEN * (limit + _MARGIN)
        if len(text) > MAX_CHARACTERS:
            return True
        return len(text) > start and len(self.encode(head(text, start))) > limit + _MARGIN

    def cut(self, text: Text, limit: int) -> tuple[str, int]:
        """The start of the text that has at most `limit` tokens, and how many it has."""
        text = head(text, MAX_CHARACTERS)
        if (count := len(self.encode(text, limit + 1))) <= limit:
            return text, count

        # The library does not tell where in the text a token ends, so that takes a search.
        def tokens(characters: int) -> int:
            stop_if_abandoned()
            return len(self.encode(text[:characters], limit + 1))

        end = 8 * limit
        while end < len(text) and tokens(end) <= limit:
            end *= 4
        end = bisect.bisect_right(range(1, min(end, len(text))), limit, key=tokens)
        return text[:end], tokens(end)

    def decode(self, ids: Array) -> str:
        """The text as a model writes it back, without its special tokens."""
        return self._compiled.decode(ids.tolist())
