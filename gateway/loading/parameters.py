"""Checks the parameters of an admin's load or unload."""

from typing import Any

from gateway.errors import Forbidden, InvalidRequest, quoted


def refuse_overrides() -> Forbidden:
    return Forbidden(
        'the "config" and "file:" overrides would let a key run code on the server; '
        "put the files in Triton's repository, and load the model without them"
    )


def check_parameters(parameters: dict[str, Any], *switches: str) -> None:
    if any(k.strip().lower().partition(":")[0] in ("config", "file") for k in parameters):
        raise refuse_overrides()
    for key, value in parameters.items():
        if key not in switches:
            raise InvalidRequest(f"this call takes no parameter {quoted(key)}; leave it out")
        if not isinstance(value, bool):
            raise InvalidRequest(f"the parameter {quoted(key)} must be true or false")
