"""Loads the settings. Flags override environment variables, which override the YAML file."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import EnvSettingsSource, SettingsError

from gateway.config.explain import explain, unknown_key
from gateway.config.numbers import as_typed, with_typed_parameters
from gateway.config.settings import (
    NO_SETTING,
    SECRETS,
    ModelVariables,
    Settings,
    SettingsFromEnvironment,
    Variable,
)
from gateway.config.variables import fitting, merge, model_entries, override
from gateway.config.yaml_file import Tree, parse
from gateway.errors import SetupError, quoted

# What Kubernetes injects for a Service named `gateway`.
_SERVICE_LINK = re.compile(r"GATEWAY_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_\w+=|PORT=\w+://)")


class SettingsSource:
    """Where a gateway's settings come from. Its methods return them, and warnings to log."""

    def __init__(self, flags: Mapping[str, Any] | None = None, config_file: str | None = None):
        config_file = config_file or os.environ.get("GATEWAY_CONFIG", "").strip()
        self.path = Path(config_file) if config_file else None
        self.first_content = b""
        self.first_warnings: list[str] = []
        # What the command changes, such as the address of the Triton that it has started.
        self.adjustments: list[Callable[[Settings], Settings]] = []
        self._flags = flags or {}

    def load(self) -> tuple[Settings, list[str]]:
        if not self.path:
            return self._complete({})
        self.first_content = self.read()
        settings, self.first_warnings = self._complete(parse(self.path, self.first_content))
        return settings, self.first_warnings

    def reload(self, content: bytes) -> tuple[Settings, list[str]]:
        assert self.path
        if not (tree := parse(self.path, content)):
            raise SetupError(f"{self.path} is empty; to return to the defaults, restart")
        return self._complete(tree)

    def can_change(self) -> bool:
        """What comes through a pipe or a descriptor, as in `--config <(...)`, is read only once."""
        own = re.compile(r"/dev/(stdin|fd/)|/proc/self/")
        return bool(self.path and not self.path.is_fifo() and not own.match(str(self.path)))

    def read(self) -> bytes:
        assert self.path
        try:
            return self.path.read_bytes()
        except OSError as error:
            raise SetupError(f"cannot read the config file {self.path}: {error.strerror}") from None

    def _complete(self, tree: Tree) -> tuple[Settings, list[str]]:
        if NO_SETTING in tree:
            raise SetupError(f"bad setting {NO_SETTING}: {unknown_key([NO_SETTING])}")
        variables, warnings = _read_variables()
        for_models = [each for each in variables if each.path[0] == "models" and each.path[1:]]
        for variable in variables:
            if variable.path[0] == SECRETS:
                _override_secrets(tree, variable)
            elif variable not in for_models and (problem := override(tree, variable)):
                warnings.append(problem)
        merge(tree, self._flags)
        try:
            if for_models:
                warnings += _override_models(tree, for_models)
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


class _Environment(EnvSettingsSource):
    def decode_complex_value(self, field_name: str, field: FieldInfo, value: Any) -> Any:
        if super().decode_complex_value(field_name, field, value) is value:
            return value
        return json.loads(value, parse_float=as_typed)


def _read_variables() -> tuple[list[Variable], list[str]]:
    """Those for a whole section come first, so that one for a single setting overrides them."""
    variables, warnings = [], []
    for name, value in os.environ.items():
        if not name.upper().startswith("GATEWAY_") or name == "GATEWAY_CONFIG":
            continue
        if _SERVICE_LINK.match(f"{name}={value}") or not value.strip():
            continue
        path = name.lower().removeprefix("gateway_").split("__")
        if path[0] == SECRETS and path[1:]:
            key = "__".join(path[1:]).replace("_", "-")
            variables.append(Variable(name=name, path=[SECRETS, key], value={key: value}))
        elif problem := unknown_key(path):
            warnings.append(f"ignoring the variable {quoted(name)}: {problem}")
        elif path[::2] == ["models", "prompt"] and len(path) == 3:  # its spaces are part of it
            variables.append(Variable(name=name, path=path, value=value))
        elif (found := _decode(name, path, value.strip())) is not None or path[1:]:
            variables.append(Variable(name=name, path=path, value=found))
    return sorted(variables, key=lambda each: len(each.path)), warnings


def _decode(name: str, path: list[str], text: str) -> Any:
    source = _Environment(SettingsFromEnvironment)
    source.env_vars = {name.lower(): text}
    try:
        found = with_typed_parameters(source())
    except (SettingsError, TypeError, ValueError, RecursionError) as error:
        raise SetupError(f"a GATEWAY_ variable for a whole section must be JSON: {error}") from None
    for key in path:
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _override_secrets(tree: Tree, variable: Variable) -> None:
    """The names of gRPC metadata have no letter case."""
    old, new = tree.get(SECRETS), variable.value
    if isinstance(old, dict) and isinstance(new, dict):
        replaced = {name.lower() for name in new}
        new = {name: value for name, value in old.items() if name.lower() not in replaced} | new
    tree[SECRETS] = new


def _override_models(tree: Tree, variables: list[Variable]) -> list[str]:
    """Fits the variables to the names in the file, and keeps them for those in Triton."""
    models = tree.get("models")
    models = models if isinstance(models, dict) else {}
    rest = Settings.model_validate(tree | {"models": {}})
    names = {*models, *rest.aliases, *(t.model for each in rest.aliases.values() for t in each)}
    names.update(rest.rollouts, *((r.from_.model, r.to.model) for r in rest.rollouts.values()))
    if isinstance(required := rest.health.required_models, list):
        names.update(required)
    fits = {each.path[1]: fitting(each.path[1], names) for each in variables}
    in_file = {name: models.get(name) for found in fits.values() for name in found}
    given = ModelVariables(variables=variables, in_file=in_file, fits=fits)
    entries, problems = model_entries(given)
    given.variables = [each for each in variables if len(fits[each.path[1]]) < 2]
    tree |= {"models": models | entries, NO_SETTING: given}
    return problems
