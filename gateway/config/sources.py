"""Loads the settings. Flags override environment variables, which override the YAML file."""

import difflib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_settings import EnvSettingsSource, SettingsError

from gateway.config.rollout import Target
from gateway.config.settings import Settings, SettingsFromEnvironment, variable_spelling
from gateway.errors import SetupError, nearest, quoted

Tree = dict[str, Any]

_TEXT = "tag:yaml.org,2002:str"
# What Kubernetes injects for a Service named `gateway`.
_SERVICE_LINK = re.compile(r"GATEWAY_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_\w+=|PORT=\w+://)")
_SECRETS = "triton_metadata"  # its values are text, whatever they look like, and are never shown
_SECRET_VARIABLE = f"gateway_{_SECRETS}__"


class SettingsSource:
    """Where a gateway's settings come from. Its methods return them, and warnings to log."""

    def __init__(self, flags: Mapping[str, Any] | None = None, config_file: str | None = None):
        config_file = config_file or os.environ.get("GATEWAY_CONFIG", "").strip()
        self.path = Path(config_file) if config_file else None
        self.first_content = b""
        # What the command changes, such as the address of the Triton that it has started.
        self.adjustments: list[Callable[[Settings], Settings]] = []
        self._flags = flags or {}

    def load(self) -> tuple[Settings, list[str]]:
        if not self.path:
            return self._complete({})
        self.first_content = self.read()
        return self._complete(_parse(self.path, self.first_content))

    def reload(self, content: bytes) -> tuple[Settings, list[str]]:
        assert self.path
        if not (tree := _parse(self.path, content)):
            raise SetupError(f"{self.path} is empty; to return to the defaults, restart")
        return self._complete(tree)

    def read(self) -> bytes:
        assert self.path
        try:
            return self.path.read_bytes()
        except OSError as error:
            raise SetupError(f"cannot read the config file {self.path}: {error.strerror}") from None

    def _complete(self, tree: Tree) -> tuple[Settings, list[str]]:
        variables, warnings = _read_variables()
        _merge(tree, variables)
        _merge(tree, self._flags)
        try:
            settings = Settings.model_validate(tree)
        except ValidationError as error:
            raise SetupError(_explain(error)) from None
        if settings.needs_keys and "authorization" in settings.forward_headers:
            warnings.append(
                "ignoring authorization in forward_headers: it holds the gateway's own key"
            )
        for adjust in self.adjustments:
            settings = adjust(settings)
        return settings, warnings


def load_settings(
    flags: Mapping[str, Any] | None = None, config_file: str | None = None
) -> tuple[Settings, list[str]]:
    return SettingsSource(flags, config_file).load()


class _Loader(yaml.SafeLoader):
    """Reads every key as text, since a model may be named `1` or `on`. Rejects duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if key.value == _SECRETS and isinstance(value, yaml.MappingNode):
                for _, secret in value.value:
                    secret.tag = _TEXT if isinstance(secret, yaml.ScalarNode) else secret.tag
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{quoted(key.value)} is set twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = _TEXT
        return super().construct_mapping(node, deep)


def _parse(path: Path, content: bytes) -> Tree:
    try:
        tree = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise SetupError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        problem = str(error).splitlines()[0]
        raise SetupError(f"{path} is not YAML saved as UTF-8: {problem}") from None
    if not isinstance(tree, dict | None):
        raise SetupError(f"{path} must hold lines such as `port: 8080`, with a space after `:`")
    return _tidy(tree or {}, path.absolute().parent)


def _tidy(tree: Tree, folder: Path, above: tuple[str, ...] = ()) -> Tree:
    """Drops empty sections, and resolves file names relative to the config file's folder."""
    tidy = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            tidy[key] = _tidy(value, folder, (*above, key))
        elif (isinstance(value, str) and _names_a_file(*above, key)) or (
            isinstance(value, str) and _names_a_folder(folder, value, *above, key)
        ):
            tidy[key] = str(folder / value.strip())  # type: ignore[assignment]
        elif value is None and above[:1] == ("tenants",) and (len(above) == 1 or key == "models"):
            raise SetupError(f"bad setting {'.'.join((*above, key))}: it is empty; fill or drop it")
        elif value is not None or _names_a_file(*above, key) or key.endswith("_file"):
            tidy[key] = "" if value is None else value  # type: ignore[assignment]
    return tidy


def _names_a_file(*keys: str) -> bool:
    match keys:
        case ("models", _, "probe", "inputs" | "outputs", _, "file"):
            return True
        case ("models", _, "chat_template") | ("tenants", _, "keys_file"):
            return True
        case ("auth" | "tls" | "triton_tls", key):
            return key.endswith("_file")
    return False


def _names_a_folder(folder: Path, value: str, *keys: str) -> bool:
    """A tokenizer is a folder, or else a name on the hub."""
    if keys[::2] != ("models", "tokenizer") or len(keys) != 3:
        return False
    return value.strip().startswith(".") or os.path.exists(folder / value.strip())


def _read_variables() -> tuple[Tree, list[str]]:
    known, secrets, warnings = {}, {}, []
    for name, value in os.environ.items():
        if not name.upper().startswith("GATEWAY_") or name == "GATEWAY_CONFIG":
            continue
        if _SERVICE_LINK.match(f"{name}={value}") or not value.strip():
            continue
        if name.lower().startswith(_SECRET_VARIABLE):
            secrets[name.lower().removeprefix(_SECRET_VARIABLE).replace("_", "-")] = value
        elif problem := _unknown_key(name.lower().removeprefix("gateway_").split("__")):
            warnings.append(f"ignoring the variable {quoted(name)}: {problem}")
        else:
            known[name.lower()] = value.strip()
    source = EnvSettingsSource(SettingsFromEnvironment)
    source.env_vars = known
    try:
        tree = source()
    except (SettingsError, TypeError, ValueError) as error:
        raise SetupError(f"a GATEWAY_ variable for a whole section must be JSON: {error}") from None
    _merge(tree, {_SECRETS: secrets} if secrets else {})
    return tree, warnings


def _merge(base: Tree, over: Mapping[str, Any]) -> None:
    for key, value in over.items():
        # A variable cannot spell `My-Model`, so its `my_model` overrides that entry of the file.
        key = next((old for old in base if key in (variable_spelling(old), old.lower())), key)
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            _merge(base[key], value)
        else:
            base[key] = value


def _unknown_key(path: list[str]) -> str | None:
    section: type[BaseModel] | None = Settings
    keys = iter(path)
    for key in keys:
        if section is None:
            return f"{quoted(key)} follows a setting that has no parts"
        if key not in section.model_fields:
            return f"{quoted(key)} is no setting; {_nearest_key(key, section)}"
        annotation = section.model_fields[key].annotation
        if get_origin(annotation) is dict:
            if get_args(annotation)[1] is Any:
                return None
            next(keys, None)  # skip the key that the user chose, such as a model's name
        section = Target if section is Settings and key == "aliases" else _section_in(annotation)
    return None


def _section_in(annotation: Any) -> type[BaseModel] | None:
    kinds = (annotation, *get_args(annotation))
    return next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None)


def _nearest_key(key: str, section: type[BaseModel]) -> str:
    misplaced = [path for path, _ in walk_settings() if path.endswith(f".{key}")]
    if misplaced and not difflib.get_close_matches(key, section.model_fields, cutoff=0.9):
        return f"did you mean {' or '.join(misplaced)}?"
    return nearest(key, section.model_fields)


def walk_settings(
    section: type[BaseModel] = Settings, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Each setting's dotted name and default."""
    for key, field in section.model_fields.items():
        inner = _section_in(field.annotation)
        if inner is None or not isinstance(field.default, BaseModel | dict):
            yield prefix + key, field.default
        if inner is not None:
            named = ".NAME." if get_origin(field.annotation) is dict else "."
            yield from walk_settings(inner, prefix + key + named)


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    # pydantic's path also holds the type names of union members, which are not settings.
    path = [key for key in first["loc"] if isinstance(key, str) and not _is_type_name(key)]
    if first["type"] == "extra_forbidden":
        return f"bad setting {'.'.join(path)}: {_unknown_key(path)}"
    problem = first["msg"].removeprefix("Value error, ")
    if path[:1] == [_SECRETS]:
        plain = first["type"] == "value_error"
        return f"bad setting {_SECRETS}: {problem if plain else 'expected lines of NAME: TEXT'}"
    if first["type"] == "model_type":
        problem = "expected a section with keys under it"
    elif path[-1:] in (["rate_limit_store"], ["keys_file"]) or isinstance(first["input"], dict):
        return f"bad setting {'.'.join(path)}: {problem}"  # a secret, or too long to quote
    return f"bad setting {'.'.join(path)} = {quoted(str(first['input']))}: {problem}"


def _is_type_name(key: str) -> bool:
    return key == "Probe" or "[" in key
