"""Reads files of bearer keys. No message here ever shows a key."""

import hashlib
import math
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from gateway.config.followed_file import Content, read_content
from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.runtime.board import Table

_COMMENT = re.compile(r"(?:^|\s)#.*")
# Whatever looks like a hash is never a key itself, or all who can read the file could log in.
_MEANT_AS_HASH = re.compile(r"^sha256\s*:|sha256:[0-9a-f]{64}|\sexpires\s*=", re.I)
_HASHED = re.compile(r"sha256:\s*([0-9a-f]{64})(?:\s+expires=(\S+))?", re.I)
_MAX_BAD_LINES = 10  # so many are named

Source = tuple[str, str, Path]  # the name of the setting, the tenant and the file


def digest_of(key: bytes) -> bytes:
    """Keys are looked up by this, so that the time taken says nothing about any key."""
    return hashlib.sha256(key).digest()


class KeyLine(NamedTuple):
    number: int
    expires: float = math.inf


@dataclass(slots=True)
class KeysFile:
    tenant: str
    path: Path
    lines: dict[bytes, KeyLine] = field(default_factory=dict)  # by digest
    errors: list[str] = field(default_factory=list)  # while it has `lines`, each is of one line


KEYS = Table[Source, KeysFile]("keys")


def read_keys_file(setting: str, tenant: str, path: Path) -> KeysFile:
    return parse_keys_file((setting, tenant, path), read_content(path))


def parse_keys_file(source: Source, content: Content) -> KeysFile:
    setting, tenant, path = source
    found, name = KeysFile(tenant, path), f"{setting} {path}"
    if content.error:
        found.errors.append(f"cannot read {name}: {content.error}")
        return found
    if (text := text_of(content.data)) is None:
        found.errors.append(f"{name} is not UTF-8; save it so")
        return found
    for number, line in enumerate(text.splitlines(), 1):
        # A byte order mark may begin any line, where files were joined.
        if not (entry := _COMMENT.sub("", line.lstrip("\ufeff")).strip()):
            continue
        try:
            digest, expires = _read_entry(entry)
        except ValueError as error:
            if len(found.errors) < _MAX_BAD_LINES:
                found.errors.append(f"{name}, line {number}: {error}")
            continue
        if digest not in found.lines or expires > found.lines[digest].expires:
            found.lines[digest] = KeyLine(number, expires)
    if not (found.lines or found.errors):
        found.errors.append(f"{name} holds no key; add one with `triton-gateway keys new`")
    return found


def text_of(data: bytes) -> str | None:
    """None if it is not UTF-8. UTF-16 with no byte order mark shows only by its NULs."""
    try:
        return None if b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return None


def read_date(text: str) -> datetime:
    """A day stands for its beginning, and a time with no zone is in UTC."""
    if not re.match(r"\d{4}-\d\d-\d\d(T|$)", text := text.upper()):
        raise ValueError
    when = datetime.fromisoformat(text)
    return when.astimezone(UTC) if when.tzinfo else when.replace(tzinfo=UTC)


def _read_entry(entry: str) -> tuple[bytes, float]:
    """The digest, and when it expires."""
    if not _MEANT_AS_HASH.search(entry):
        return digest_of(entry.encode()), math.inf
    if not (hashed := _HASHED.fullmatch(entry)):
        raise ValueError(
            "expected sha256: and 64 hex digits, and then nothing or expires=DATE; "
            "`triton-gateway keys new` writes such a line"
        )
    if (digest := bytes.fromhex(hashed[1])) == digest_of(b""):
        raise ValueError("this is the hash of an empty key; use `triton-gateway keys new`")
    try:
        return digest, read_date(hashed[2]).timestamp() if hashed[2] else math.inf
    except (ValueError, OverflowError):
        raise ValueError(
            "expires is no date; write it as 2030-01-31 or 2030-01-31T12:00:00Z"
        ) from None


def owners(files: Iterable[KeysFile]) -> tuple[dict[bytes, tuple[str, float]], list[str]]:
    """The tenant and expiry of each key, by digest, and an error for each that two tenants have."""
    first: dict[bytes, KeysFile] = {}
    expires: dict[bytes, float] = {}
    clashes: dict[bytes, str] = {}
    for file in files:
        for digest, line in file.lines.items():
            expires[digest] = max(line.expires, expires.get(digest, -math.inf))
            if (other := first.setdefault(digest, file)).tenant != file.tenant:
                clashes[digest] = (
                    f"the same key stands in {other.path}, line {other.lines[digest].number} "
                    f"(tenant {other.tenant}) and in {file.path}, line {line.number} (tenant "
                    f"{file.tenant}); give each tenant keys of its own"
                )
    found = {d: (file.tenant, expires[d]) for d, file in first.items() if d not in clashes}
    return found, [*clashes.values()]


def check_keys_files(settings: Settings, in_use: Settings | None = None) -> list[str]:
    """Raises at the first error, and returns warnings.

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
    return [
        f"every key in {file.path} has expired; add one with `triton-gateway keys new`"
        for file in files.values()
        if file.lines and all(line.expires <= time.time() for line in file.lines.values())
    ]
