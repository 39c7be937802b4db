"""`triton-gateway keys new`: makes a key, and adds its hash to a keys file."""

import argparse
import fcntl
import os
import re
import secrets
import stat
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from gateway.errors import SetupError
from gateway.tenants.keys_file import digest_of, read_date, text_of

_PREFIX = "tgw_"  # so that a scanner can find a leaked key, and no key looks like a flag
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def keys_flags() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(add_help=False)
    add = flags.add_argument
    add("action", choices=["new"], help="make a key")
    add("--file", required=True, type=Path, help="the keys file; it is made if it is missing")
    add(
        "--expires",
        type=_expiry,
        metavar="WHEN",
        help="a time from now, such as 30d or 12h, or a date (default: never)",
    )
    return flags


def run_keys(options: argparse.Namespace, for_triton: Sequence[str]) -> int:
    if for_triton:
        raise SetupError("keys starts no Triton, so it takes no arguments after --")
    key = _PREFIX + secrets.token_urlsafe(32)
    line = f"sha256:{digest_of(key.encode()).hex()}"
    if options.expires:
        line += f" expires={options.expires:%Y-%m-%dT%H:%M:%SZ}"
    try:
        _append(options.file, line)
    except OSError as error:
        raise SetupError(
            f"cannot add a key to {options.file}: {error.strerror}; "
            "give --file a file that you may write, in a folder that exists"
        ) from None
    try:
        os.write(1, f"{key}\n".encode())  # a buffer would fail only at the exit
    except OSError as error:
        raise SetupError(
            f"cannot print the key: {error.strerror}; nobody has it, so make another"
        ) from None
    return 0


def _expiry(text: str) -> datetime:
    now = datetime.now(UTC)
    try:
        # A capital M might mean months.
        if span := re.fullmatch(r"([0-9]{1,9}) ?([smhdwSHDW])", text.strip()):
            when = now + timedelta(**{_UNITS[span[2].lower()]: int(span[1])})
        else:
            when = read_date(text.strip())
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(
            "give a time from now, such as 90m, 12h, 30d or 2w, or a date, such as 2030-01-31"
        ) from None
    if when <= now:
        raise argparse.ArgumentTypeError("that is not in the future; give a later time")
    return when


def _append(path: Path, line: str) -> None:
    """In place, so that the file keeps its owner, mode and links."""
    with open(path, "a+b", buffering=0, opener=partial(os.open, mode=0o600)) as file:
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode) or os.path.sameopenfile(file.fileno(), 1):
            raise SetupError(
                f"{path} must be a plain file, and not where the key is printed; "
                "the hash goes to --file, and the key to its user"
            )
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if (text := text_of(old := file.read())) is None:
            raise SetupError(f"{path} is not UTF-8, so the gateway cannot read it; save it so")
        end = "\r\n" if "\r\n" in text else "\n"
        unfinished = text.lstrip("\ufeff") and not text.endswith("\n")
        new = f"{end if unfinished else ''}{line}{end}".encode()
        try:
            while new:
                new = new[file.write(new) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(len(old))  # half a line could be a key without its expiry
            raise
