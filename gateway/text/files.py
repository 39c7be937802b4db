"""Finds a tokenizer's folder, on disk or in the Hugging Face cache, and reads its small files."""

import contextlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from gateway.errors import SetupError

_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "sentence_bert_config.json",
    "chat_template.jinja",
    "chat_template.json",
]


def find_folder(name: str, refresh: bool) -> Path:
    """Unless `refresh` is set, the hub is asked only for a name that is not in its cache."""
    if os.path.isdir(name):
        return Path(name)
    if os.path.isfile(name):
        raise SetupError(f"{name} is a file; name the folder that holds tokenizer.json")
    if name.startswith(("/", ".")):
        raise SetupError(f"there is no folder {name}; check the path")
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    disable_progress_bars()
    if not refresh:
        with contextlib.suppress(OSError, ValueError):
            folder = Path(hub.snapshot_download(name, allow_patterns=_FILES, local_files_only=True))
            if (folder / "tokenizer.json").exists():
                return folder
    try:
        return Path(hub.snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # the hub client's errors share no base class
        raise SetupError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}); check the name and the network, and set HF_TOKEN for a "
            "private model"
        ) from None


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it so") from None


def read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        found = json.loads(read_text(path)) if path.exists() else {}
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return found


def special_tokens(folder: Path) -> dict[str, str]:
    """Such as `bos_token`, by the names under which a chat template uses them."""
    given = read_object(folder / "special_tokens_map.json")
    given |= {k: v for k, v in read_object(folder / "tokenizer_config.json").items() if v}
    tokens = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in given.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def stated_limit(folder: Path) -> int | None:
    """The most tokens that the model reads. sentence-transformers' own limit comes first."""
    for file, key in (
        ("sentence_bert_config.json", "max_seq_length"),
        ("tokenizer_config.json", "model_max_length"),
    ):
        limit = read_object(folder / file).get(key)
        if type(limit) is int and 0 < limit < 2**31:  # transformers writes 1e30 for no limit
            return limit
    return None


def template_in_folder(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return read_text(file)
    return _template_in_json(folder / "tokenizer_config.json") or _template_in_json(
        folder / "chat_template.json"
    )


def template_in_file(path: Path) -> str:
    text = read_text(path)
    template = _template_in_json(path) if path.suffix.lower() == ".json" else text
    if not (template and template.strip()):
        raise SetupError(f"{path} holds no chat template")
    return template


def _template_in_json(path: Path) -> str | None:
    found = read_object(path).get("chat_template")
    if isinstance(found, list):  # several, by name
        named = [each for each in found if isinstance(each, dict) and each.get("name") == "default"]
        found = named[0].get("template") if named else None
    return found if isinstance(found, str) else None
