"""Finds a model's chat templates: the usual one, and any for requests with tools."""

from pathlib import Path
from typing import Any

from gateway.errors import SetupError
from gateway.text.files import read_object, read_text, tokenizer_config

DEFAULT, FOR_TOOLS = "default", "tool_use"


def templates_in_folder(folder: Path) -> dict[str, str]:
    files = {
        DEFAULT: folder / "chat_template.jinja",
        FOR_TOOLS: folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if files[DEFAULT].exists():
        return {name: read_text(file) for name, file in files.items() if file.exists()}
    return _in_json(folder / "tokenizer_config.json") or _in_json(folder / "chat_template.json")


def templates_in_file(path: Path) -> dict[str, str]:
    text = read_text(path)
    templates = _in_json(path) if _is_json(path) else {DEFAULT: text}
    if not templates.get(DEFAULT, "").strip():
        raise SetupError(f"{path} holds no chat template")
    return templates


def config_of_file(path: Path) -> dict[str, Any]:
    """The tokenizer's config that goes with a template's file, if there is one."""
    saved_together = path.stem.lower() in ("chat_template", "tokenizer_config")
    own = read_object(path) if _is_json(path) else {}
    return own | tokenizer_config(path.parent) if saved_together else own


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _in_json(path: Path) -> dict[str, str]:
    found = read_object(path).get("chat_template")
    listed = found if isinstance(found, list) else [{"name": DEFAULT, "template": found}]
    return {
        each["name"]: each["template"]
        for each in listed
        if isinstance(each, dict)
        and each.get("name") in (DEFAULT, FOR_TOOLS)
        and isinstance(each.get("template"), str)
        and each["template"]
    }
