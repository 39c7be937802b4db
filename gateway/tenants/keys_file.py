"""Reads files of bearer keys. No message here ever shows a key."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from gateway.config.followed_file import Content, read_content
from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.runtime.board import Table

_COMMENT = re.compile(r"(?:^|\s)#.*")

Source = tuple[str, str, Path]  # the name of the setting, the tenant and the file


def digest_of(key: bytes) -> bytes:
    """Keys are looked up by this, so that the time taken says nothing about any key."""
    return hashlib.sha256(key).digest()


@dataclass(slots=True)
class KeysFile:
    tenant: str
    path: Path
    lines: dict[bytes, int] = field(default_factory=dict)  # the number of each key's, by digest
    errors: list[str] = field(default_factory=list)


KEYS = Table[Source, KeysFile]("keys")


def read_keys_file(setting: str, tenant: str, path: Path) -> KeysFile:
    return parse_keys_file((setting, tenant, path), read_content(path))


def parse_keys_file(source: Source, content: Content) -> KeysFile:
    setting, tenant, path = source
    found, name = KeysFile(tenant, path), f"{setting} {path}"
    if content.error:
        found.errors.append(f"cannot read {name}: {content.error}")
        return found
    try:
        lines = content.data.decode().splitlines()
    except UnicodeDecodeError:
        found.errors.append(f"{name} is not UTF-8; save it so")
        return found
    for number, line in enumerate(lines, 1):
        # A byte order mark may begin any line, where files were joined.
        if key := _COMMENT.sub("", line.lstrip("\ufeff")).strip():
            found.lines.setdefault(digest_of(key.encode()), number)
    if not found.lines:
        found.errors.append(f"{name} holds no key; write one on each line")
    return found


def owners(files: Iterable[KeysFile]) -> tuple[dict[bytes, str], list[str]]:
    """The tenant of each key, by digest, and an error for each key that two tenants have."""
    first: dict[bytes, KeysFile] = {}
    clashes: dict[bytes, str] = {}
    for file in files:
        for digest, line in file.lines.items():
            if (other := first.setdefault(digest, file)).tenant != file.tenant:
                clashes[digest] = (
                    f"the same key stands in {other.path}, line {other.lines[digest]} (tenant "
                    f"{other.tenant}) and in {file.path}, line {line} (tenant {file.tenant}); "
                    "give each tenant keys of its own"
                )
    return {d: file.tenant for d, file in first.items() if d not in clashes}, [*clashes.values()]


def check_keys_files(settings: Settings, in_use: Settings | None = None) -> None:
    """Raises at the first error.

    A file that `in_use` names too is already followed, so its faults do not hold up a reload.
    """
    followed = set(in_use.keys_files) if in_use else set()
    files = {each: read_keys_file(*each) for each in settings.keys_files}
    errors = [
        error for each, file in files.items() if each not in followed for error in file.errors
    ]
    known = set(owners(file for each, file in files.items() if each in followed)[1])
    errors += [clash for clash in owners(files.values())[1] if clash not in known]
    if errors:
        raise SetupError(errors[0])
