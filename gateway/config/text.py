"""The settings of models that embed, rerank or write text."""

from typing import Annotated, Literal

from pydantic import StringConstraints

from gateway.config.types import Count, File, Section, Word

# The space at the end of "query: " is part of it.
Prompt = Annotated[str, StringConstraints(strip_whitespace=False, max_length=10_000)]


class TextOfModel(Section):
    task: Annotated[Literal["embeddings", "rerank", "chat"] | None, Word] = None
    tokenizer: str | None = None
    pooling: Annotated[Literal["mean", "cls", "last"] | None, Word] = None
    prompt: Prompt | None = None
    truncate: Annotated[Literal["end", "start"] | None, Word] = None
    chat_template: File | None = None
    tools: Annotated[Literal["hermes", "llama3", "mistral", "ignore"] | None, Word] = None
    max_input_tokens: Count | None = None
