"""Turns the bytes of a config file into a tree of settings."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from gateway.config.numbers import NUMBER, Numeral, as_typed, with_typed_parameters
from gateway.config.settings import SECRETS
from gateway.config.store import is_address
from gateway.errors import SetupError, quoted

Tree = dict[str, Any]

_TEXT = "tag:yaml.org,2002:str"


def _nodes_at(root: yaml.Node, *path: str) -> set[yaml.Node]:
    nodes = {root}
    for step in path:
        pairs = (pair for n in nodes if isinstance(n, yaml.MappingNode) for pair in n.value)
        nodes = {value for key, value in pairs if step in ("*", key.value)}
    return nodes


class _Loader(yaml.SafeLoader):
    """Reads every key as text, since a model may be named `1` or `on`. Rejects duplicate keys."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Claims are compared as text, where YAML 1.1 would read the country `NO` as false."""
        for claim in _nodes_at(node, "tenants", "*", "claims", "*"):
            if claim.tag.endswith(":bool") and str(claim.value).lower() not in ("true", "false"):
                claim.tag = _TEXT
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep=True)  # refuses a node that holds itself
        except (ValueError, LookupError, AttributeError):
            problem = f"this is no {node.tag.rpartition(':')[2]}; put it in quotes if it is text"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if key.value == SECRETS and isinstance(value, yaml.MappingNode):
                for _, secret in value.value:
                    secret.tag = _TEXT if isinstance(secret, yaml.ScalarNode) else secret.tag
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{quoted(key.value)} is set twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = _TEXT
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> int | float | Numeral:
        """YAML 1.1 would read `010` as 8 and `1:30` as 90, and would round long fractions."""
        text = self.construct_scalar(node)
        if text.lower().endswith((".inf", ".nan")):
            return self.construct_yaml_float(node)
        return as_typed(text)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
# YAML 1.1 takes `1e-3` and `089` for text.
_Loader.add_constructor("number", lambda _, node: Numeral(node.value))
_Loader.add_implicit_resolver("number", re.compile(rf"{NUMBER}\Z"), list("-+.0123456789"))


def parse(path: Path, content: bytes) -> Tree:
    try:
        tree = with_typed_parameters(yaml.load(content, _Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        problem = f"{path}, line {line}: not valid YAML: {error.problem}"
        if (at := content.find("\xa0".encode())) >= 0:  # as text from a web page may have
            problem += f"; retype the no-break space in line {len(content[: at + 1].splitlines())}"
        raise SetupError(problem) from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply; check its brackets") from None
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
        elif value is None and _must_be_filled(*above, key):
            raise SetupError(f"bad setting {'.'.join((*above, key))}: it is empty; fill or drop it")
        elif value is not None or _names_a_file(*above, key) or key.endswith("_file"):
            tidy[key] = "" if value is None else value  # type: ignore[assignment]
    return tidy


def _must_be_filled(*keys: str) -> bool:
    """To drop one of these would let more callers in."""
    match keys:
        case ("tenants", _) | ("tenants", _, "models" | "claims", *_) | ("auth", "oidc"):
            return True
    return False


def _names_a_file(*keys: str) -> bool:
    match keys:
        case ("models", _, "probe", "inputs" | "outputs", _, "file"):
            return True
        case ("models", _, "chat_template") | ("tenants", _, "keys_file"):
            return True
        case ("auth" | "tls" | "triton_tls", key) | ("auth", "oidc", key):
            return key.endswith("_file")
    return False


def _names_a_folder(folder: Path, value: str, *keys: str) -> bool:
    """A store is a folder, or else an address. A tokenizer is one, or else a name on the hub."""
    if keys in (("store",), ("capture", "dir")):
        return bool(value.strip()) and not is_address(value)
    if keys[::2] != ("models", "tokenizer") or len(keys) != 3:
        return False
    return value.strip().startswith(".") or os.path.exists(folder / value.strip())
