"""Tells a misspelt field of a v2 request from one that is merely of no use to a server.

Triton ignores every field that it does not read, and clients rely on that: many copy a tensor's
metadata or config into their request. So the gateway ignores them too. It refuses only a name that
is nearly one of the protocol's, because its sender expects an effect that it would not have.
"""

import difflib
import functools
from collections.abc import Iterable
from itertools import islice
from typing import Any

from gateway.errors import InvalidRequest, quoted
from gateway.tensors import fields

_LIKENESS = 0.75  # as "nmae" has to "name"
_MOST_COMPARED = 16  # comparing is slow, and a body may hold any number of names


class Place:
    """One kind of JSON object in a request.

    `names` are the protocol's fields there. `others` are real fields that look like one of them.
    `synonyms` are real too, but are a mistake in an object that lacks the field they stand for.
    """

    def __init__(
        self, names: Iterable[str], others: Iterable[str] = (), **synonyms: Iterable[str]
    ) -> None:
        self._names = frozenset(names)
        self._synonyms = {word: name for name, words in synonyms.items() for word in words}
        self._real = self._names.union(others, self._synonyms)

    def check(self, objects: list[Any], what: str) -> list[dict[str, Any]]:
        """Returns the objects, if that is what they are and none has a likely typo."""
        unfamiliar: dict[str, None] = {}
        for given in objects:
            if type(given) is dict and self._names.issuperset(given):
                continue
            fields.read_object(given, what)
            for word, name in self._synonyms.items():
                if word in given and name not in given:
                    raise _typo(what, word, name)
            unfamiliar |= {key: None for key in given if key not in self._real}
        if unfamiliar:
            for key in islice(unfamiliar, _MOST_COMPARED):
                if meant := _meant(key[:64], self._names):
                    raise _typo(what, key, meant)
        return objects


@functools.lru_cache(1024)  # a client sends the same names with every request
def _meant(key: str, names: frozenset[str]) -> str | None:
    return next(iter(difflib.get_close_matches(key.casefold(), names, 1, _LIKENESS)), None)


def _typo(what: str, key: str, meant: str) -> InvalidRequest:
    return InvalidRequest(f'{what} has an unknown field {quoted(key)}; did you mean "{meant}"?')


# The names in camel case are how protobuf's JSON spells the fields of the gRPC request.
_BODY = ("inputs", "outputs", "parameters", "id", "model_name", "model_version")
_LIKE_BODY = ("modelName", "modelVersion", "model_versions", "model_operations", "modelOperations")
_TENSOR = ("name", "shape", "datatype", "data", "parameters")
_DATATYPE = ("data_type", "dataType", "dtype")

BODY = Place(_BODY, _LIKE_BODY, inputs=["input"], outputs=["output"])
# A body that was copied from the model's config has its "input" and "output" beside "inputs".
BODY_WITH_CONFIG = Place(_BODY, [*_LIKE_BODY, "output"], inputs=["input"])
INPUT = Place(_TENSOR, ["reshape"], datatype=_DATATYPE, shape=["dims"])
OUTPUT = Place(_TENSOR, ["reshape", *_DATATYPE])
INPUT_PARAMETERS = Place(["binary_data_size"], ["binary_data", "binary_data_output"])
OUTPUT_PARAMETERS = Place(
    ["binary_data", "classification"], ["binary_data_size", "binary_data_output"]
)
INDEX_BODY = Place(["ready"])
CONTROL_BODY = Place(["parameters"])
