"""Finds a tokenizer's folder, on disk or in the Hugging Face cache, and reads its small files."""

import contextlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from gateway.errors import SetupError

_SMALL_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "config.json",
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
]
# A module has a folder such as 2_Dense. The weights of the first, the transformer, are Triton's.
_FILES = [*_SMALL_FILES, *(f"[0-9]_*/{name}" for name in _SMALL_FILES), "[1-9]_*/model.safetensors"]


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
            if any(folder.rglob("tokenizer.json")):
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


def read_json(path: Path) -> Any:
    try:
        found = json.loads(text := read_text(path))
        if "\\ud" in text.lower():
            json.dumps(found, ensure_ascii=False).encode()  # fails on half a surrogate pair
        return found
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None


def read_object(path: Path, required: bool = False) -> dict[str, Any]:
    """Empty if there is no such file."""
    found = read_json(path) if required or path.exists() else {}
    if not isinstance(found, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return found


def tokenizer_config(folder: Path) -> dict[str, Any]:
    """With the tokens that only the older files name."""
    config = read_object(folder / "tokenizer_config.json")
    older = read_object(folder / "special_tokens_map.json")
    ids = read_object(folder / "added_tokens.json")
    older["added_tokens_decoder"] = {str(n): {"content": token} for token, n in ids.items()}
    return config | {name: value for name, value in older.items() if not config.get(name)}


def change_times(folder: Path) -> frozenset[int]:
    paths = [path for pattern in _FILES for path in folder.glob(pattern)]
    return frozenset(path.stat().st_ctime_ns for path in paths if path.exists())


def token_count(value: object) -> int | None:
    """None unless it is one. transformers writes 1e30 for no limit."""
    return value if type(value) is int and 0 < value < 2**31 else None


def cannot_honour(file: Path, what: str) -> SetupError:
    return SetupError(
        f"{file} has {what}, which changes the result, and which the gateway cannot apply; build "
        "that step into the model, and name a copy of the folder without it"
    )
