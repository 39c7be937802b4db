"""The settings that name a store. No message holds the value, which may have a password."""

import re
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, PlainValidator, WithJsonSchema

# So that a mistyped address, such as `valkey:6379`, does not become a folder of this gateway's own.
_ADDRESS = re.compile(
    r"[^/]*:.*|rediss?//.*|redis|valkey|localhost|[^/]+\.svc(\.[^/]*)?|\d+(\.\d+){3}|[$~].*",
    re.IGNORECASE | re.DOTALL,
)


def is_address(text: str) -> bool:
    return bool(_ADDRESS.fullmatch(text.strip()))


def _redis_url(text: str) -> str:
    scheme, _, rest = text.partition("://")
    url = f"{scheme.lower()}://{rest}"
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
        valid = valid and bool(re.fullmatch(r"/?\d*", parts.path))
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(
            "write it as redis://HOST:PORT or redis://:PASSWORD@HOST:PORT/NUMBER, with %2F for a / "
            "and %23 for a # in the password; rediss:// is TLS"
        )
    return url


def _folder_or_url(value: object) -> Path | str:
    text = str(value).strip() if isinstance(value, str | Path) else ""
    if not (text and text.isprintable()):
        raise ValueError("expected a folder, or redis://HOST:PORT")
    if not is_address(text):
        return Path(text).absolute()
    if ":" not in text:
        raise ValueError(
            "write a server as redis://HOST:PORT, and a folder as ./NAME or a full path; "
            "$ and ~ are not expanded"
        )
    return _redis_url(text)


RedisUrl = Annotated[str, AfterValidator(_redis_url)]
StorePlace = Annotated[
    Path | str, PlainValidator(_folder_or_url), WithJsonSchema({"type": "string"})
]
