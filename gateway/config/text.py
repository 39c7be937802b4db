"""The settings of models that embed, rerank or write text."""

from pathlib import Path
from typing import Annotated, Literal

from gateway.config.types import Count, Section, Word


class TextOfModel(Section):
    task: Annotated[Literal["embeddings", "rerank", "chat"] | None, Word] = None
    tokenizer: str | None = None
    pooling: Annotated[Literal["mean", "cls"] | None, Word] = None
    chat_template: Path | None = None
    max_input_tokens: Count | None = None
