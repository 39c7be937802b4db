"""The settings of models that embed, rerank or write text."""

from typing import Annotated, Literal

from gateway.config.types import Count, File, Section, Word


class TextOfModel(Section):
    task: Annotated[Literal["embeddings", "rerank", "chat"] | None, Word] = None
    tokenizer: str | None = None
    pooling: Annotated[Literal["mean", "cls"] | None, Word] = None
    chat_template: File | None = None
    max_input_tokens: Count | None = None
