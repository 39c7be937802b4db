"""The settings of tenants."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_settings import NoDecode

from gateway.config.auth import Claims
from gateway.config.types import Number, Section, Word, as_list

DEFAULT_TENANT = "default"


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", text):
        raise ValueError("a tenant's name has up to 64 letters, digits and _.-")
    if text != DEFAULT_TENANT == text.lower():
        raise ValueError("write default in lower case, or choose another name")
    return text


def _file_name(value: object) -> object:
    if not isinstance(value, Path | None) and not (
        isinstance(value, str) and value.strip() and value.isprintable()
    ):
        raise ValueError("expected the name of a file that holds the keys")
    return value


TenantName = Annotated[str, AfterValidator(_name)]


class TenantSettings(Section):
    keys_file: Annotated[Path | None, BeforeValidator(_file_name)] = None
    claims: Claims | None = None
    models: Annotated[list[str], NoDecode, BeforeValidator(as_list)] = ["*"]
    max_priority: Annotated[Literal["high", "normal", "low"] | None, Word] = None
    admin: bool = False
    share: Annotated[float, Number, Field(ge=0.001, le=1e6)] = 1
    requests_per_second: Annotated[float, Number, Field(ge=1e-6, le=1e9)] | None = None
