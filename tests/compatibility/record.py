"""Reads the record in released/, and compares what a gateway does with it.

Add to the record at each release. To change or remove an entry is to break somebody's set-up.

A mapping may have gained keys, and a list of mappings entries. Any other value must be equal,
but for these: `<text>`, `<number>`, `<present>`, `~PATTERN` for text that begins with a match, and
`{<includes>: [...]}` for a list that may have grown.
"""

import re
from pathlib import Path

import yaml

FOLDER = Path(__file__).parent / "released"
_KINDS = {"<text>": str, "<number>": int | float, "<present>": object}


def read(name):
    return yaml.safe_load((FOLDER / f"{name}.yaml").read_text())


def assert_holds(found, released):
    problems = list(differences(found, released))
    assert not problems, "\n".join(problems)


def fields_of(value, place="", found=None):
    """The keys of each object in a document, by its place."""
    found = {} if found is None else found
    if isinstance(value, dict):
        found.setdefault(place, set()).update(value)
        for key, each in value.items():
            fields_of(each, f"{place}.{key}".lstrip("."), found)
    elif isinstance(value, list):
        for each in value:
            fields_of(each, f"{place}[]", found)
    return found


def differences(found, released, path=""):
    if isinstance(released, dict) and "<includes>" not in released and isinstance(found, dict):
        for key, value in released.items():
            if key in found:
                yield from differences(found[key], value, f"{path}/{key}")
            else:
                yield f"{path}/{key} is missing from {list(found)}"
    elif not _matches(found, released):
        yield f"{path} was released as {released!r}, but is {found!r}"


def _matches(found, released):
    match released:
        case {"<includes>": entries} | ([dict(), *_] as entries):
            return isinstance(found, list) and all(
                any(not any(differences(item, entry)) for item in found) for entry in entries
            )
        case list():
            same_length = isinstance(found, list) and len(found) == len(released)
            return same_length and all(map(_matches, found, released))
        case str() if released in _KINDS:
            return isinstance(found, _KINDS[released])
        case str() if released.startswith("~"):
            return isinstance(found, str) and re.match(released[1:], found)
    return found == released and isinstance(found, bool) == isinstance(released, bool)
