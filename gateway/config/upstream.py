"""The settings that say where Triton is, and what it is sent beside a request."""

import re
from typing import Annotated

from pydantic import AfterValidator

_RESERVED_PARAMETER = re.compile(
    "priority|timeout|headers|binary_data_output|sequence_(id|start|end)|(triton|shared_memory)_.*"
)


def _address(text: str) -> str:
    match = re.fullmatch(r"(\[[0-9a-f:.]+\]|[\w.-]+)(?::(\d{1,5}))?", text.strip().lower())
    if not match or not 0 < int(match[2] or 8001) < 65536:
        raise ValueError("write Triton's gRPC address as HOST:PORT, such as localhost:8001")
    return f"{match[1]}:{int(match[2] or 8001)}"


def _forwarded_header(text: str) -> str:
    name = text.strip().lower()
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", name):
        raise ValueError("write a header's whole name, such as x-tenant, and not a pattern")
    if _RESERVED_PARAMETER.fullmatch(name):
        raise ValueError("Triton gives a parameter of that name a meaning; use another header")
    return name


def _metadata(given: dict[str, str]) -> dict[str, str]:
    """Its messages never hold a value, which may be a secret."""
    metadata = {name.lower(): value for name, value in given.items()}
    if len(metadata) < len(given):
        raise ValueError("two names differ only in letter case; keep one")
    for name, value in metadata.items():
        if not re.fullmatch(r"(?!grpc-)[a-z0-9_.-]+(?<!-bin)", name):
            raise ValueError(
                "a name may hold only letters, digits and _.-, and may neither begin with grpc- "
                "nor end in -bin; write NAME: VALUE"
            )
        if not re.fullmatch(r"[ -~]+", value):
            raise ValueError(f"the value of {name} must be one line of ASCII text, and not empty")
    return metadata


Address = Annotated[str, AfterValidator(_address)]
ForwardedHeader = Annotated[str, AfterValidator(_forwarded_header)]
Metadata = Annotated[dict[str, str], AfterValidator(_metadata)]
