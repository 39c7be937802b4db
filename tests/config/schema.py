"""Writes the JSON Schema of the config file: `python -m tests.config.schema`.

The types come from the settings, and the descriptions from the tables in docs/configuration.md.
"""

import json
import re
from pathlib import Path

from gateway.config.numbers import NUMBER, SIZE
from gateway.config.settings import Settings

DOCS = Path(__file__).parents[2] / "docs"
PATH = DOCS / "config.schema.json"
# The other spellings that validators accept, which pydantic cannot see.
_TEXT, _OFF = {"type": "string"}, {"const": False}
# pydantic leaves its own words for the bounds that follow a validator.
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_ALSO = {"shm.file_mode": _TEXT, "shm.mode": _OFF, "models.NAME.probe": _OFF}
_ALSO |= {"rollouts.NAME.compare": _OFF, "rollouts.NAME.from": _TEXT, "rollouts.NAME.to": _TEXT}
_AS_THEY_ARE = ("file_mode", "NAME")  # the last is a probe's parameter


def build():
    rows = re.findall(
        r"^\| `([a-z][\w.]+)` \| .*? \| (.*) \|$", (DOCS / "configuration.md").read_text(), re.M
    )
    meanings = {name: re.sub(r"\[(.*?)\]\(.*?\)|\*\*", r"\1", text) for name, text in rows}
    generated = Settings.model_json_schema()
    definitions = generated.pop("$defs")

    def expand(node, path):
        node = {_BOUNDS.get(k, k): v for k, v in node.items() if k not in ("title", "description")}
        if reference := node.pop("$ref", None):
            node = expand(definitions[reference.rpartition("/")[2]], path)
            return node | {"type": ["object", "null"]} if "properties" in node else node
        if node.get("type") in ("integer", "number") and path[-1] not in _AS_THEY_ARE:
            text = SIZE if path[-1].endswith("_bytes") else NUMBER + " *%?" * (path[-1] == "weight")
            node |= {"type": [node["type"], "string"], "pattern": rf"^\s*{text}\s*$"}
        if "anyOf" in node:
            node["anyOf"] = [expand(each, path) for each in node["anyOf"]]
        for key in {"items", "additionalProperties"} & node.keys():
            if isinstance(node[key], dict):
                node[key] = expand(node[key], [*path, "NAME"])
        if "properties" in node:
            node["properties"] = {k: setting(v, [*path, k]) for k, v in node["properties"].items()}
        return node

    def setting(node, path):
        name, node = ".".join(path), expand(node, path)
        kinds = [each.get("type") for each in node.get("anyOf", [node])]
        if "additionalProperties" in node:  # a section may be left empty
            node["type"] = ["object", "null"]
        if also := _ALSO.get(name, _TEXT if "array" in kinds else None):
            node = {"anyOf": [node, also]}
        if name.startswith("rollouts.") and path[-1] == "version":
            node["type"] = ["integer", "string"]
        if name == "aliases":  # a lone target needs no list, and a target may be only a name
            targets = node["additionalProperties"]
            targets["items"]["properties"]["version"]["type"] = ["integer", "string"]
            targets["items"] = {"anyOf": [targets["items"], _TEXT]}
            node["additionalProperties"] = {"anyOf": [targets, targets["items"]]}
        return node | ({"description": meanings[name]} if name in meanings else {})

    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "triton-gateway"}
    return json.dumps(head | expand(generated, []), indent=1) + "\n"


if __name__ == "__main__":
    PATH.write_text(build())
