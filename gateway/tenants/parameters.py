"""Holds the parameters that Triton itself acts on to a tenant's rights. No I/O."""

import hashlib

from gateway.admission.priority import Priority
from gateway.config.tenants import DEFAULT_TENANT
from gateway.tenants.tenant import Tenant
from gateway.tensors.model import Model
from gateway.tensors.tensor import PROBE_ID, Parameters

# The ids that tenants' sequences have in Triton.
_NUMBERS = range(2**62, 2**63)
_PREFIX = "tenant-"


def private_sequence_id(tenant: str, given: int | str) -> int | str:
    """The id that Triton sees. It is the same on every gateway, and no other tenant can cause it.

    `default` keeps its ids, so that its sequences survive when tenants are first set.
    """
    reserved = given.startswith(_PREFIX) if isinstance(given, str) else given in _NUMBERS
    if not given or (tenant == DEFAULT_TENANT and not reserved):
        return given
    digest = hashlib.sha256(repr((tenant, given)).encode()).digest()
    if isinstance(given, str):
        return _PREFIX + digest[:16].hex()
    return _NUMBERS.start + int.from_bytes(digest) % _NUMBERS.start


def private_request_id(tenant: str, given: str) -> str:
    """Likewise for a request's id. It ends with the given one, so that Triton's log shows that."""
    if tenant == DEFAULT_TENANT and given != PROBE_ID and not given.startswith(_PREFIX):
        return given
    return f"{_PREFIX}{tenant}/{given}"


def lower_priority(tenant: Tenant, model: Model, parameters: Parameters) -> None:
    """In Triton, 1 is the highest. None, or one that the model lacks, means its default level."""
    if tenant.max_priority is Priority.HIGH or not model.lowest_priority:
        return
    given = parameters.get("priority")
    if tenant.max_priority is Priority.LOW:
        parameters["priority"] = model.lowest_priority
    elif type(given) is int and 0 < given < model.default_priority:
        parameters["priority"] = model.default_priority
