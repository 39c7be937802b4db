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
from gateway.text import files, tokenizer_config
from gateway.text.long_text import Text, head, tail
from gateway.text.tokens import MAX_CHARACTERS, Layout, Side, join

# The library's layouts for a tokenizer that has no post-processor.
_PLAIN: dict[str, Any] = {
    "single": [{"seq": "A"}],
    "pair": [{"seq": "A"}, {"seq": "B", "type_id": 1}],
}
# Ordinary text has under 16 characters to a token, and cutting it adds far fewer tokens than this.
_CHARACTERS_PER_TOKEN, _MARGIN = 16, 4096


_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    def __init__(self, folder: Path, options: dict[str, Any], lower_case: bool) -> None:
        """`options` count as if they were in tokenizer_config.json."""
        path, config = folder / "tokenizer.json", files.tokenizer_config(folder) | options
        source = files.read_object(path, required=True)
        try:
            tokenizer_config.apply(source, config, lower_case)
            described = tokenizers.Tokenizer.from_str(json.dumps(source))
            padding, truncation = described.padding, described.truncation
            described.padding = described.truncation = None
            described.add_tokens(_missing_tokens(source, config))
            self._compiled = described.compile()
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            problem = "with the options in tokenizer_config.json, is not a tokenizer"
            raise SetupError(f"{path}, {problem}: {error}") from None
        processor = described.post_processor
        layouts = _PLAIN | (json.loads(processor.__getstate__()) if processor else {})
        typed = tokenizer_config.gives_type_ids(config)
        self.single, self.pair = Layout(layouts["single"], typed), Layout(layouts["pair"], typed)
        self.special_tokens = tokenizer_config.special_tokens(config)
        added = self._compiled.added_tokens.values()
        self.added_tokens = {token.content for token in added}
        self.reserved_tokens = {token.content for token in added if token.special}
        self.reserved_tokens |= tokenizer_config.reserved_tokens(config)
        self._splits_special = bool(config.get("split_special_tokens"))
        self.limit = files.token_count(config.get("model_max_length"))
        self.usual_cut = truncation.max_length if truncation else None
        cuts = config.get("truncation_side") or (truncation and truncation.direction)
        self.truncation_side: Side = "left" if cuts == "left" else "right"
        self.pads_left = (config.get("padding_side") or (padding and padding.direction)) == "left"
        pad_id = self._compiled.token_to_id(self.special_tokens.get("pad_token", ""))
        self.pad_id = pad_id if pad_id is not None else padding.pad_id if padding else 0
        bos = self.special_tokens.get("bos_token", "")
        adds_it = self._compiled.encode("").ids[:1] == [self._compiled.token_to_id(bos)]
        # The model tokenizes a prompt, so it would read this twice if the prompt began with it.
        self.added_bos = bos if adds_it else ""
        # SentencePiece drops the space at the start of what it decodes, be it only one token.
        self.strips_a_space = "\u2581" in json.dumps(source.get("decoder"), ensure_ascii=False)

    def encode(self, text: Text, most: int | None = None, side: Side = "right") -> Array:
        """The ids, with no special token added. What is beyond `most` is cut off at `side`.

        So is what is beyond MAX_CHARACTERS.
        """
        text = (head if side == "right" else tail)(text, MAX_CHARACTERS)
        truncation = Truncation(most, direction=side) if most else None
        return np.array(self._encode(text, truncation).ids, np.int32)

    def _encode(self, text: str, truncation: Truncation | None = None) -> tokenizers.Encoding:
        return self._compiled.encode(
            text,
            add_special_tokens=False,
            encode_special_tokens=self._splits_special,
            truncation=truncation,
        )

    def prompt_tokens(self, prompt: str) -> int:
        """How many tokens at the start of a row sentence-transformers takes to be its prompt."""
        ids = join([self.single.fill(self.encode(prompt))])[0].tolist() if prompt else []
        special = {self._compiled.token_to_id(token) for token in self.reserved_tokens}
        return len(ids) - bool(ids and ids[-1] in special)

    def count(self, text: Text) -> int | None:
        """With no special token added. None if the text is too long to try."""
        if len(text) > MAX_CHARACTERS:
            return None
        return len(self._encode(str(text)))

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


def _missing_tokens(source: dict[str, Any], config: dict[str, Any]) -> list[tokenizers.AddedToken]:
    """The added tokens that only the config has."""
    known = {token["content"] for token in source.get("added_tokens", ())}
    further = tokenizer_config.further_special_tokens(config)
    named = [*tokenizer_config.added_tokens(config), *({"content": each} for each in further)]
    return [
        tokenizers.AddedToken(
            token["content"],
            **{"special": token["content"] in further}
            | {key: token[key] for key in token.keys() & _FLAGS},
        )
        for token in named
        if token["content"] not in known
    ]
