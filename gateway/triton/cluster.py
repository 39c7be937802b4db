"""The replicas behind the configured addresses, and the models that they have between them."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from gateway.config.settings import Settings
from gateway.errors import InvalidRequest, NotFound, Unavailable, nearest, quoted
from gateway.tensors.model import Model
from gateway.triton.replica import Replica, refresh
from gateway.triton.restrictions import FULL_ACCESS, Access, access_of, guards_secret, secrets_of

REFRESH_TIMEOUT = 1.0  # so that a silent replica does not hold up a lookup

R = TypeVar("R", bound=Replica)


class Cluster(Generic[R]):
    """The coordinator has a `PolledCluster`, and each worker a `MirroredCluster`."""

    def __init__(self) -> None:
        self.replicas: dict[str, R] = {}
        self.unresolved: dict[str, str] = {}  # names without an address, and why
        self.used: set[str] = set()  # the models that callers have asked for, whose configs matter

    def live(self) -> list[R]:
        return [replica for replica in self.replicas.values() if replica.up]

    def any_live(self) -> R:
        if live := self.live():
            return live[0]
        problems = {a: r.problem for a, r in self.replicas.items()} | self.unresolved
        raise Unavailable(
            "no Triton is reachable; the gateway serves as soon as one is, so retry",
            detail="; ".join(f"{address}: {problem}" for address, problem in problems.items()),
        )

    def access(self, settings: Settings, header_values: Callable[[str], list[bytes]]) -> Access:
        """What Triton would allow the caller that has sent these headers."""
        if not guards_secret(settings):
            return FULL_ACCESS
        known = [replica.restrictions for replica in self.live()]
        return access_of(known, secrets_of(settings), header_values)

    def names(self) -> set[str]:
        """The names of all models, including those last seen on a replica that is now down."""
        return set[str]().union(*[replica.catalog.models for replica in self.replicas.values()])

    def holders(self, name: str, version: str = "") -> list[R]:
        return [r for r in self.replicas.values() if r.up and r.model(name, version)]

    def known(self, name: str, version: str = "") -> Model | None:
        """With no version, it is the newest that any live replica holds."""
        found = None
        for replica in self.replicas.values():
            model = replica.model(name, version) if replica.up else None
            if model and (found is None or int(model.version) > int(found.version)):
                found = model
        if found:
            self.used.add(name)
        return found

    def peek(self, wanted: Iterable[tuple[str, str]]) -> list[Model]:
        """Those of these names and versions that are loaded. It does not count as their use."""
        return [m for each in wanted for r in self.holders(*each)[:1] if (m := r.model(*each))]

    async def find(
        self, name: str, version: str, visible: Callable[[str], bool], other_names: Iterable[str]
    ) -> Model:
        """For an unknown name, it suggests one of the `visible` models and `other_names`."""
        if model := self.known(name, version):
            return model
        # Poll again: the model may have been loaded, or Triton may have started, a moment ago.
        if reachable := [r for r in self.replicas.values() if r.up or r.channels.next_ready()]:
            await self._poll_again([r for r in reachable if not r.frozen_since])
        if model := self.known(name, version):
            return model
        self.any_live()
        if any(replica.model(name, version) for replica in self.replicas.values()):
            raise Unavailable(f"the replicas that have model {quoted(name)} are down; retry")
        if any(name in replica.ambiguous for replica in self.live()):
            raise InvalidRequest(
                f"several of Triton's repositories hold a model {quoted(name)}, so that name is "
                "ambiguous; call it through its ensemble, or rename it"
            )
        if versions := self.versions(name):
            raise NotFound(
                f"{_unknown(name)} version {quoted(version)[1:-1]} is not found; "
                f"the loaded versions are {', '.join(versions)}; name none for the latest"
            )
        raise self.not_found(name, visible, other_names)

    async def _poll_again(self, replicas: list[R]) -> None:
        await refresh(replicas, REFRESH_TIMEOUT)

    def not_found(
        self, name: str, visible: Callable[[str], bool], other_names: Iterable[str]
    ) -> NotFound:
        hint = nearest(name, filter(visible, self.names().union(other_names) - {name}))
        return NotFound(f"{_unknown(name)} is not found; {hint}")

    def versions(self, name: str) -> list[str]:
        found = {v for replica in self.holders(name) for v in replica.catalog.models[name] if v}
        return sorted(found, key=int)


def _unknown(name: str) -> str:
    return f"Request for unknown model: '{quoted(name)[1:-1]}'"
