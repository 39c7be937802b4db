"""The kinds of value that settings have."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)
from pydantic_settings import NoDecode

from gateway.config.numbers import read_millis, read_number, read_size


def as_word(value: object) -> object:
    if value is False:  # YAML reads a bare `off` as false
        return "off"
    return value.strip().lower() if isinstance(value, str) else value


def as_list(value: object) -> object:
    """Accepts a list, or an environment variable's text: `a, b` or `["a", "b"]`."""
    if isinstance(value, str):
        return [item for item in re.split(r"""[\s,"']+""", _unbracket(value.strip())) if item]
    return value


def _unbracket(text: str) -> str:
    is_list = text.startswith("[") and text.endswith("]")  # unlike "[::1]:8001"
    return text[1:-1] if is_list else text


def _possible_path(path: Path) -> Path:
    if b"\0" in os.fsencode(path):  # which also raises for half a surrogate pair
        raise ValueError("a file's name cannot hold a NUL; write the name in single quotes")
    return path


File = Annotated[Path, AfterValidator(_possible_path)]
Number = BeforeValidator(read_number)
Word = BeforeValidator(as_word)
Count = Annotated[int, Number, Field(gt=0, lt=2**40)]
Millis = Annotated[int, BeforeValidator(read_millis), Field(gt=0, lt=2**40)]
MillisOrZero = Annotated[int, BeforeValidator(read_millis), Field(ge=0, lt=2**40)]
Port = Annotated[int, Number, Field(gt=0, lt=65536)]
Size = Annotated[int, BeforeValidator(read_size), Field(gt=0)]
Names = Annotated[list[str], NoDecode, BeforeValidator(as_list)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)
