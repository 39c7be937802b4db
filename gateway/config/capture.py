"""The settings of capture."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from gateway.config.types import File, Millis, Number, Section, Size

Share = Annotated[float, Number, Field(ge=0, le=1)]


def _named(value: object) -> object:
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is empty; name a folder")
    return value


class Capture(Section):
    dir: Annotated[File, BeforeValidator(_named)] | None = None
    max_bytes: Annotated[Size, Field(ge=2**17)] = 2**30  # an empty file has 8 KiB
    keep_ms: Annotated[Millis, Field(ge=1000)] = 7 * 24 * 3_600_000
