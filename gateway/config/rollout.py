"""The settings of aliases, and of loading models."""

import graphlib
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from gateway.config.numbers import read_decimal
from gateway.config.types import Count, Millis, Number, Section

_MAX_DEPTH = 8


def _name(text: str) -> str:
    if not (0 < len(text) <= 256 and text.isprintable()):
        raise ValueError("a name has 1 to 256 printable characters")
    return text


def _text(value: object) -> object:
    return str(value) if type(value) is int else value  # a model may be named 2024


def _version(value: object) -> str:
    if not (text := "" if value is None else str(value).strip()):
        return ""
    number = read_decimal(text)
    if number is None or not 0 <= number < 10**18 or number != int(number):
        raise ValueError("a version is the number of its folder, such as 2; omit it for the newest")
    return str(int(number))


def _weight(value: object) -> object:
    return value.strip().removesuffix("%").strip() if isinstance(value, str) else value


Name = Annotated[str, BeforeValidator(_text), AfterValidator(_name)]


class Target(Section):
    model: Name
    version: Annotated[str, BeforeValidator(_version)] = ""
    weight: Annotated[float, Field(ge=0, le=1e9), Number, BeforeValidator(_weight)] = 1

    @property
    def label(self) -> str:
        return f'model "{self.model}"' + f" version {self.version}" * bool(self.version)


def _as_targets(value: object) -> list[Any]:
    """A lone name or target stands for a list of one."""
    given = value if isinstance(value, list) else [value]
    return [{"model": each} if type(each) in (str, int) else each for each in given]


def _check_targets(targets: list[Target]) -> list[Target]:
    labels = [target.label for target in targets]
    if twice := next((label for label in labels if labels.count(label) > 1), None):
        raise ValueError(f"{twice} is listed twice; keep one")
    if len({"weight" in target.model_fields_set for target in targets}) > 1:
        raise ValueError("give every target a weight, or none for equal shares")
    if not any(target.weight for target in targets):
        raise ValueError("it needs a target with a weight above 0")
    return targets


def _no_circle(aliases: dict[str, list[Target]]) -> dict[str, list[Target]]:
    """A target that has its alias's own name is the model, and so closes no circle."""
    below = {
        name: [t.model for t in targets if t.model != name and t.model in aliases]
        for name, targets in aliases.items()
    }
    depths: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(below).static_order():
            depths[name] = 1 + max((depths[other] for other in below[name]), default=0)
            if depths[name] > _MAX_DEPTH:
                raise ValueError(f"{name} leads through over {_MAX_DEPTH} aliases; name a model")
    except graphlib.CycleError as error:
        circle = " -> ".join(reversed(error.args[1]))
        raise ValueError(f"{circle} is a circle; point one of them at a model") from None
    return aliases


Targets = Annotated[
    list[Target], Field(max_length=64), BeforeValidator(_as_targets), AfterValidator(_check_targets)
]
Aliases = Annotated[dict[Name, Targets], Field(max_length=10_000), AfterValidator(_no_circle)]


class Loading(Section):
    on_demand: bool = False
    max_models: Count | None = None
    max_overlap: Annotated[int, Number, Field(ge=0, lt=2**40)] = 0
    idle_ms: Millis | None = None


class LoadingOfModel(Section):
    keep_loaded: bool = False
