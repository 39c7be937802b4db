"""Triton's --grpc-restricted-protocol: what it restricts, and what that closes to one caller.

With no keys, the gateway does not know its callers. So it must not lend them its secret.
"""

import asyncio
import enum
import hmac
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, field

import grpc

from gateway.config.settings import Settings
from gateway.errors import Forbidden, Unavailable
from gateway.triton import messages

_SECRET_PREFIX = "triton-grpc-protocol-"  # Triton puts this before the key in its flag


class Protocol(enum.StrEnum):
    """The groups of calls that the gateway makes or answers for callers, as Triton names them."""

    HEALTH = "health"
    METADATA = "metadata"
    INFERENCE = "inference"
    CONFIG = "model-config"
    REPOSITORY = "model-repository"
    STATISTICS = "statistics"


LISTING = Protocol.STATISTICS, Protocol.REPOSITORY  # each gives the names of the loaded models
SIGNATURE = Protocol.METADATA, Protocol.CONFIG  # each gives a model's tensors

_NO_MODEL = "triton-gateway restriction check"
_CALLS: dict[Protocol, tuple[str, dict[str, object]]] = {
    Protocol.HEALTH: ("ServerLive", {}),
    Protocol.METADATA: ("ServerMetadata", {}),
    Protocol.INFERENCE: ("ModelInfer", {"model_name": _NO_MODEL}),
    Protocol.CONFIG: ("ModelConfig", {"name": _NO_MODEL}),
    Protocol.REPOSITORY: ("RepositoryIndex", {"ready": True}),
    Protocol.STATISTICS: ("ModelStatistics", {"name": _NO_MODEL}),
}

# The header that each protocol needs, or "" for none. One that is not known is left out.
Restrictions = dict[Protocol, str]


def secrets_of(settings: Settings) -> dict[str, str]:
    """The rest of triton_metadata opens nothing in Triton. It may be a proxy's token."""
    return {k: v for k, v in settings.triton_metadata.items() if k.startswith(_SECRET_PREFIX)}


def guards_secret(settings: Settings) -> bool:
    """Whether callers are held to Triton's restrictions."""
    return not settings.needs_keys and bool(secrets_of(settings))


async def find_restrictions(
    ask_without_secret: Callable[..., Awaitable[object]], protocols: Iterable[Protocol]
) -> Restrictions:
    found: Restrictions = {}

    async def try_one(protocol: Protocol) -> None:
        method, fields = _CALLS[protocol]
        try:
            await ask_without_secret(method, **fields)
        except grpc.aio.AioRpcError as error:
            if match := messages.RESTRICTED.match(text := error.details() or ""):
                found[protocol] = match["header"]
            elif messages.MODEL_NOT_LOADED.search(text):
                found[protocol] = ""
        else:
            found[protocol] = ""

    await asyncio.gather(*map(try_one, protocols))
    return found


@dataclass(frozen=True, slots=True)
class Access:
    """What Triton would allow one caller."""

    # For each closed protocol, why. Empty if it is closed because nothing is known yet.
    closed: dict[Protocol, str] = field(default_factory=dict)

    def allows(self, *any_of: Protocol) -> bool:
        return any(protocol not in self.closed for protocol in any_of)

    def require(self, *any_of: Protocol) -> None:
        if self.allows(*any_of):
            return
        reasons = [self.closed[protocol] for protocol in any_of]
        if not all(reasons):
            raise Unavailable(
                "no Triton is reachable, or it has yet to say which calls it restricts; retry"
            )
        raise Forbidden(reasons[0])

    def visible(
        self, name: str, may_use: Callable[[str], bool], settings: Settings
    ) -> Callable[[str], bool]:
        """`may_use`, for a lookup of `name`. Its error suggests other names, which is a listing."""
        if self.allows(Protocol.REPOSITORY) or (
            self.allows(*LISTING) and not settings.loading.on_demand
        ):
            return may_use
        return lambda other: other == name and may_use(name)


FULL_ACCESS = Access()


def access_of(
    replicas: Collection[Restrictions],
    secrets: dict[str, str],
    header_values: Callable[[str], list[bytes]],
) -> Access:
    """A request may go to any of the `replicas`, so each must allow it."""
    sent = {
        name
        for name, secret in secrets.items()
        if hmac.compare_digest(next(iter(header_values(name)), b""), secret.encode())
    }
    closed = {}
    for protocol in Protocol:
        headers = {each.get(protocol) for each in replicas} or {None}
        if missing := sorted(filter(None, headers - sent)):
            closed[protocol] = _refusal(protocol, missing[0], missing[0] in secrets)
        elif None in headers and len(sent) < len(secrets):
            closed[protocol] = ""
    return Access(closed)


def _refusal(protocol: Protocol, header: str, gateway_has_it: bool) -> str:
    cure = f"send the header {header} with Triton's secret, or set keys (auth.api_keys_file)"
    if not gateway_has_it:
        cure = f"give {header} its value in the setting triton_metadata, and then {cure}"
    return f"this needs Triton's {protocol} calls, which it restricts; {cure}"
