"""Finds the name that a variable means: `MY_MODEL` fits `my_model`, `My-Model` and others."""

import copy
import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from gateway.config.settings import (
    ModelSettings,
    ModelVariables,
    Settings,
    Variable,
    variable_spelling,
)
from gateway.errors import quoted


def fitting(spelling: str, names: Iterable[str]) -> list[str]:
    # Docker and Kubernetes allow `-` and `.` in a variable's name.
    return sorted({name for name in names if spelling in (variable_spelling(name), name.lower())})


def fits_several(variable: Variable, names: list[str]) -> str:
    return (
        f"ignoring the variable {quoted(variable.name)}: it fits {' and '.join(map(quoted, names))}"
        "; move the setting to the config file, under the exact name"
    )


def override(tree: dict[str, Any], variable: Variable) -> str | None:
    """Sets the variable's value in the tree, or returns why not."""
    *above, last = variable.path
    for key in above:
        if len(names := fitting(key, tree) or [key]) > 1:
            return fits_several(variable, names)
        if not isinstance(tree.get(names[0]), dict):
            tree[names[0]] = {}
        tree = tree[names[0]]
    if len(names := fitting(last, tree) or [last]) > 1:
        return fits_several(variable, names)
    merge(tree, {names[0]: copy.deepcopy(variable.value)})
    return None


def merge(base: dict[str, Any], over: Mapping[str, Any]) -> None:
    """By exact names, which JSON can spell."""
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merge(base[key], value)
        else:
            base[key] = value


def model_entries(given: ModelVariables) -> tuple[dict[str, Any], list[str]]:
    """The file's entries under the variables that fit them, and why any variable was left out.

    A variable that fits no name has an entry under its own spelling.
    """
    entries, problems = copy.deepcopy(given.in_file), []
    for variable in given.variables:
        _, spelling, *keys = variable.path
        if len(names := given.fits[spelling] or [spelling]) > 1:
            problems.append(fits_several(variable, names))
            continue
        entry = {"entry": entries.get(names[0])}
        if problem := override(entry, variable.model_copy(update={"path": ["entry", *keys]})):
            problems.append(problem)
        entries[names[0]] = entry["entry"]
    return {name: entry for name, entry in entries.items() if entry is not None}, problems


def fitted(settings: Settings, in_triton: Iterable[str]) -> Settings:
    """The settings for a Triton with these models. `settings` itself, if that changes nothing."""
    if not (given := settings.from_variables):
        return settings
    names = {*in_triton, *given.in_file}
    fits = {spelling: fitting(spelling, names) for spelling in given.fits}
    if fits == given.fits:
        return settings
    stale = {name for spelling, found in given.fits.items() for name in found or [spelling]}
    models = {name: own for name, own in settings.models.items() if name not in stale}
    given = given.model_copy(update={"fits": fits})
    models |= {name: _valid_part(entry) for name, entry in model_entries(given)[0].items()}
    return settings.model_copy(update={"models": models, "from_variables": given})


def _valid_part(entry: dict[str, Any]) -> ModelSettings:
    """The file may hold a placeholder, which went unseen while a variable overrode it."""
    try:
        return ModelSettings.model_validate(entry)
    except ValidationError as error:
        bad = {each["loc"][0] for each in error.errors()}
        return ModelSettings.model_validate({k: v for k, v in entry.items() if k not in bad})


def ambiguous_variables(settings: Settings) -> Iterator[str]:
    if given := settings.from_variables:
        for variable in given.variables:
            if len(names := given.fits[variable.path[1]]) > 1:
                yield fits_several(variable, names)


def misspelt_names(settings: Settings, in_triton: Iterable[str]) -> dict[str, str]:
    """A message for each entry of the file that spells a model's name as a variable would.

    A typo counts too where it would let a model with side effects be probed and retried.
    """
    names = {*in_triton, *settings.aliases}
    absent = settings.models.keys() - names
    meant: dict[str, list[str]] = {}
    for name in (unset := sorted(names - settings.models.keys()) if absent else []):
        if (spelling := variable_spelling(name)) in absent:
            meant.setdefault(spelling, []).append(name)
    for entry in () if settings.loading.on_demand else sorted(absent - meant.keys()):
        if settings.models[entry].retry is False and (
            close := difflib.get_close_matches(entry, unset, n=1, cutoff=0.75)
        ):
            meant[entry] = close
    return {
        spelling: f"models.{spelling} applies to no model, since a name in the file is exact; "
        f"if you mean {' or '.join(map(quoted, found))}, write that"
        for spelling, found in meant.items()
    }
