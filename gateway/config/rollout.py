"""The settings of aliases, of rollouts, and of loading models."""

import graphlib
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_settings import NoDecode

from gateway.config.numbers import read_decimal
from gateway.config.types import Count, Millis, MillisOrZero, Number, Section, Word, as_list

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


class ModelVersion(Section):
    model: Name
    version: Annotated[str, BeforeValidator(_version)] = ""

    @property
    def label(self) -> str:
        return f'model "{self.model}"' + f" version {self.version}" * bool(self.version)


class Target(ModelVersion):
    weight: Annotated[float, Field(ge=0, le=1e9), Number, BeforeValidator(_weight)] = 1

    # Only a rollout makes targets that differ in these.
    stands_by: ClassVar[bool] = False  # with a weight of 0, it still serves if no other can
    takes_versions: ClassVar[bool] = True  # a request that names a version may go to it


def _as_target(value: object) -> object:
    return {"model": value} if type(value) in (str, int) else value


def _as_targets(value: object) -> list[Any]:
    """A lone name or target stands for a list of one."""
    given = value if isinstance(value, list) else [value]
    return list(map(_as_target, given))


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


class Compare(Section):
    tolerance: Annotated[float, Number, Field(ge=0, le=1e9)] | None = None  # with none, 0.0001
    cosine: Annotated[float, Number, Field(gt=0, le=1)] | None = None
    top: Count | None = None

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if len(self.model_dump(exclude_none=True)) > 1:
            raise ValueError("give only one of tolerance, cosine and top")
        return self


Share = Annotated[float, Number, Field(ge=0, le=1)]
Percentage = Annotated[float, Field(gt=0, le=100), Number, BeforeValidator(_weight)]


class Require(Section):
    agreement: Share = 0.99
    extra_errors: Share = 0.01
    latency_ratio: Annotated[float, Number, Field(ge=1, le=1e6)] = 1.5


def _as_steps(value: object) -> object:
    return [value] if type(value) in (int, float) else as_list(value)


def _rising(steps: list[float]) -> list[float]:
    if any(earlier >= later for earlier, later in pairwise(steps)):
        raise ValueError("each percentage must be above the last, as in [5, 25, 100]")
    return steps


Steps = Annotated[list[Percentage], NoDecode, BeforeValidator(_as_steps), AfterValidator(_rising)]


class Rollout(Section):
    from_: Annotated[ModelVersion, BeforeValidator(_as_target)] = Field(alias="from")
    to: Annotated[ModelVersion, BeforeValidator(_as_target)]
    shadow: Share = 0.2
    steps: Steps = Field([5, 25, 100], min_length=1, max_length=100)
    step_requests: Count = 200
    step_ms: MillisOrZero = 300_000
    compare: Annotated[Compare | Literal["off"], Word] = Compare()
    require: Require = Require()
    attempt: Count = 1

    @model_validator(mode="after")
    def _two_sides(self) -> Self:
        old, new = self.from_, self.to
        if old.model == new.model and not (old.version and new.version):
            raise ValueError(
                "from and to are the same model, so give each its version; without one it is "
                "the newest, which changes with a load"
            )
        if old == new:
            raise ValueError(f"from and to are both {old.label}; name the new one as to")
        return self

    @property
    def key(self) -> str:
        """What makes it this rollout, and not a new one."""
        sides = [f"{each.model}:{each.version}" for each in (self.from_, self.to)]
        return f"{' -> '.join(sides)} #{self.attempt}"


Rollouts = Annotated[dict[Name, Rollout], Field(max_length=100)]


def check_rollouts(rollouts: Rollouts, aliases: Aliases, has_store: bool) -> None:
    """Each side must be one model, or its figures would be of several."""
    if rollouts and not has_store:
        raise ValueError("a rollout keeps its verdict in the store; set store to a folder or Redis")
    behind = {name: {each.model for each in targets} for name, targets in aliases.items()}
    behind |= {name: {each.from_.model, each.to.model} for name, each in rollouts.items()}
    for name, rollout in rollouts.items():
        if name in aliases:
            raise ValueError(f"{name} is also an alias; take it out of aliases")
        for side in (rollout.from_, rollout.to):
            is_pinned = side.version and behind.get(side.model) == {side.model}
            if side.model != name and side.model in behind and not is_pinned:
                raise ValueError(
                    f"{name} leads to {side.model}, which is an alias or a rollout; name a model"
                )


class Loading(Section):
    on_demand: bool = False
    max_models: Count | None = None
    max_overlap: Annotated[int, Number, Field(ge=0, lt=2**40)] = 0
    idle_ms: Millis | None = None


class LoadingOfModel(Section):
    keep_loaded: bool = False
