"""Where an alias leads. No I/O and no state, so every worker and gateway gives the same answer.

Each target draws a number from the caller's key, scaled by its weight, and the lowest wins. This is
weighted rendezvous hashing. A target's draw does not depend on the other targets. So a weight that
grows can only win callers, and the callers of a target that is skipped spread by the other weights.
"""

import hashlib
import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gateway.config.rollout import Aliases, Target
from gateway.tensors.model import Model


class Choice(NamedTuple):
    """A model of Triton's. An empty version is the newest."""

    model: str
    version: str = ""


def ranked(aliases: Aliases, name: str, version: str = "", key: bytes = b"") -> Iterator[Choice]:
    """Where a request may go, in order of preference. With no `key`, the order is random."""
    return _walk(aliases, Choice(name, version), lambda alias, t: _draw(key, alias, t), set())


def sole(aliases: Aliases, name: str) -> Choice | None:
    """The alias's only choice, if it leads straight to one model."""
    found = None
    for target in aliases[name]:
        if target.weight or target.stands_by:
            if found or (target.model != name and target.model in aliases):
                return None
            found = Choice(target.model, target.version)
    return found


def by_weight(aliases: Aliases, name: str, version: str = "") -> list[Choice]:
    """The same choices, the heaviest first."""
    return list(_walk(aliases, Choice(name, version), lambda _, target: -target.weight, set()))


def listed(aliases: Aliases, name: str) -> list[Choice]:
    """The same choices in the order of the settings, and also those with a weight of 0."""
    return list(_walk(aliases, Choice(name), lambda *_: 0, set(), weightless=True))


def leads_through(aliases: Aliases, name: str) -> set[str]:
    """The alias, and every alias below it."""
    found, todo = set[str](), [name]
    while todo:
        if (name := todo.pop()) in aliases and name not in found:
            found.add(name)
            todo += [target.model for target in aliases[name]]
    return found


def _walk(
    aliases: Aliases,
    asked: Choice,
    rank: Callable[[str, Target], float],
    seen: set[Choice],
    weightless: bool = False,
) -> Iterator[Choice]:
    name, version = asked
    if name not in aliases:
        yield asked
        return
    if version:
        targets = [each for each in aliases[name] if each.takes_versions]
    else:
        targets = [each for each in aliases[name] if each.weight or weightless or each.stands_by]
    if len(targets) > 1:
        targets.sort(key=lambda target: rank(name, target))
    if version:  # the targets that have this version, or may have it, come first
        targets.sort(key=lambda each: (each.version != version, each.version != ""))
    for target in targets:
        choice = Choice(target.model, version or target.version)
        if target.model == name:
            yield choice
        elif choice not in seen:
            seen.add(choice)
            yield from _walk(aliases, choice, rank, seen, weightless)


def _draw(key: bytes, alias: str, target: Target) -> float:
    if not target.weight:
        return math.inf
    if not key:
        return random.expovariate(target.weight)
    text = f"{alias}\0{target.model}\0{target.version}\0".encode() + key
    bits = int.from_bytes(hashlib.blake2b(text, digest_size=6).digest())
    return -math.log((bits + 0.5) / 2**48) / target.weight


def difference(models: list[Model]) -> str:
    """How one of an alias's targets differs from the first, for a caller. Empty if none does."""
    for other in models[1:]:
        ours, theirs = _traits(models[0]), _traits(other)
        for trait in ours | theirs:
            if ours.get(trait) != theirs.get(trait):
                return f"{trait} is " + ", but ".join(
                    f'{traits.get(trait, "missing")} in "{model.name}" version {model.version}'
                    for model, traits in ((models[0], ours), (other, theirs))
                )
    return ""


def _traits(model: Model) -> dict[str, str]:
    traits = {
        f'{side} "{spec.name}"': "optional " * spec.optional + f"{spec.datatype} {list(spec.shape)}"
        for side, specs in (("input", model.inputs), ("output", model.outputs))
        for spec in specs.values()
    }
    traits["the reply"] = "a stream" if model.decoupled else "one response"
    traits["state"] = "kept" if model.sequence_slots else "not kept"
    return traits
