"""Loads the settings. Flags override environment variables, which override the YAML file."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource, SettingsError

from gateway.config.explain import explain, unknown_key
from gateway.config.settings import SECRETS, Settings, SettingsFromEnvironment, variable_spelling
from gateway.config.yaml_file import Tree, parse
from gateway.errors import SetupError, quoted

# What Kubernetes injects for a Service named `gateway`.
_SERVICE_LINK = re.compile(r"GATEWAY_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_\w+=|PORT=\w+://)")
_SECRET_VARIABLE = f"gateway_{SECRETS}__"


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
        return self._complete(parse(self.path, self.first_content))

    def reload(self, content: bytes) -> tuple[Settings, list[str]]:
        assert self.path
        if not (tree := parse(self.path, content)):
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
            raise SetupError(explain(error)) from None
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


def _read_variables() -> tuple[Tree, list[str]]:
    known, secrets, warnings = {}, {}, []
    for name, value in os.environ.items():
        if not name.upper().startswith("GATEWAY_") or name == "GATEWAY_CONFIG":
            continue
        if _SERVICE_LINK.match(f"{name}={value}") or not value.strip():
            continue
        if name.lower().startswith(_SECRET_VARIABLE):
            secrets[name.lower().removeprefix(_SECRET_VARIABLE).replace("_", "-")] = value
        elif problem := unknown_key(name.lower().removeprefix("gateway_").split("__")):
            warnings.append(f"ignoring the variable {quoted(name)}: {problem}")
        else:
            known[name.lower()] = value.strip()
    source = EnvSettingsSource(SettingsFromEnvironment)
    source.env_vars = known
    try:
        tree = source()
    except (SettingsError, TypeError, ValueError, RecursionError) as error:
        raise SetupError(f"a GATEWAY_ variable for a whole section must be JSON: {error}") from None
    _merge(tree, {SECRETS: secrets} if secrets else {})
    return tree, warnings


def _merge(base: Tree, over: Mapping[str, Any]) -> None:
    for key, value in over.items():
        # A variable cannot spell `My-Model`, so its `my_model` overrides that entry of the file.
        key = next((old for old in base if key in (variable_spelling(old), old.lower())), key)
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            _merge(base[key], value)
        else:
            base[key] = value
