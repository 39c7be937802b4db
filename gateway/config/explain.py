"""Says which setting is wrong, and suggests the one that was meant."""

import difflib
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from gateway.config.rollout import Target
from gateway.config.settings import NO_SETTING, SECRETS, Settings
from gateway.errors import nearest, quoted


def unknown_key(path: list[str]) -> str | None:
    section: type[BaseModel] | None = Settings
    keys = iter(path)
    for key in keys:
        if section is None:
            return f"{quoted(key)} follows a setting that has no parts"
        if key not in _fields(section):
            return f"{quoted(key)} is no setting; {_nearest_key(key, section)}"
        annotation = _fields(section)[key].annotation
        if key == "claims":  # each name is the user's, and a variable that is ignored lets more in
            return None
        if get_origin(annotation) is dict:
            if get_args(annotation)[1] is Any:
                return None
            next(keys, None)  # skip the key that the user chose, such as a model's name
        section = Target if section is Settings and key == "aliases" else _section_in(annotation)
    return None


def _fields(section: type[BaseModel]) -> dict[str, FieldInfo]:
    fields = section.model_fields.items()
    return {field.alias or key: field for key, field in fields if key != NO_SETTING}


def _section_in(annotation: Any) -> type[BaseModel] | None:
    kinds = (annotation, *get_args(annotation))
    return next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None)


def _nearest_key(key: str, section: type[BaseModel]) -> str:
    misplaced = [path for path, _ in walk_settings() if path.endswith(f".{key}")]
    if misplaced and not difflib.get_close_matches(key, _fields(section), cutoff=0.9):
        return f"did you mean {' or '.join(misplaced)}?"
    return nearest(key, _fields(section))


def walk_settings(
    section: type[BaseModel] = Settings, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Each setting's dotted name and default."""
    for key, field in _fields(section).items():
        inner = _section_in(field.annotation)
        required = field.is_required()
        if inner is None or not (required or isinstance(field.default, BaseModel | dict)):
            yield prefix + key, None if required else field.default
        if inner is not None:
            named = ".NAME." if get_origin(field.annotation) is dict else "."
            yield from walk_settings(inner, prefix + key + named)


def explain(error: ValidationError) -> str:
    first = error.errors()[0]
    # pydantic's path also holds the type names of union members, which are not settings.
    path = [key for key in first["loc"] if isinstance(key, str) and not _is_type_name(key)]
    if first["type"] == "extra_forbidden":
        return f"bad setting {'.'.join(path)}: {unknown_key(path)}"
    problem = first["msg"].removeprefix("Value error, ")
    if path[:1] == [SECRETS]:
        plain = first["type"] == "value_error"
        return f"bad setting {SECRETS}: {problem if plain else 'expected lines of NAME: TEXT'}"
    if first["type"] == "model_type":  # the value may be a secret whose own heading is missing
        return f"bad setting {'.'.join(path)}: expected a section with keys under it"
    secret = path[-1:] in (["store"], ["rate_limit_store"], ["keys_file"])
    # A slip in the file can put a store's address under any setting.
    secret |= "@" in str(first["input"]).partition("://")[2]
    if secret or isinstance(first["input"], dict | BaseModel):
        return f"bad setting {'.'.join(path)}: {problem}"  # a secret, or too long to quote
    return f"bad setting {'.'.join(path)} = {quoted(str(first['input']))}: {problem}"


def _is_type_name(key: str) -> bool:
    return key in ("Probe", "Compare") or "[" in key
