"""The replicas behind the configured addresses, and the models that they have between them."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterable

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.errors import InvalidRequest, NotFound, Unavailable, nearest, quoted
from gateway.runtime.background import BackgroundTasks
from gateway.tensors.model import Model
from gateway.triton.replica import Replica, refresh
from gateway.triton.restrictions import FULL_ACCESS, Access, access_of, guards_secret, secrets_of

_RESOLVE_EVERY = 2.0
_FIRST_PROBES_TAKE = 0.4
_REFRESH_TIMEOUT = 1.0  # so that a silent replica or name server does not hold up a lookup


class Cluster:
    def __init__(self, settings: LiveSettings) -> None:
        self.replicas: dict[str, Replica] = {}
        self.unresolved: dict[str, str] = {}  # names without an address, and why
        self.on_change: Callable[[], None] = lambda: None
        self.changed = asyncio.Event()  # set with each call of `on_change`
        self.in_use: Callable[[Replica], bool] = lambda _: False
        self._settings = settings
        self._addresses: dict[str, list[str]] = {}  # what each configured name resolves to
        self._draining: list[Replica] = []
        self.resolve_now = asyncio.Event()  # set it when the addresses have changed
        self._resolved = asyncio.Event()
        self._background = BackgroundTasks()

    async def start(self) -> None:
        """Waits briefly for the first polls. A worker that knows no models would refuse callers."""
        self._background.repeat(_RESOLVE_EVERY, self._resolve, self.resolve_now)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(4 * _REFRESH_TIMEOUT):
                await self._resolved.wait()
                await asyncio.gather(*(r.refresh() for r in self.replicas.values()))

    async def close(self) -> None:
        await self._background.close()
        for replica in (*self.replicas.values(), *self._draining):
            await replica.close()

    def live(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.up]

    def any_live(self) -> Replica:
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
        return {name for replica in self.replicas.values() for name in replica.catalog.models}

    def holders(self, name: str, version: str = "") -> list[Replica]:
        return [r for r in self.replicas.values() if r.up and r.model(name, version)]

    def known(self, name: str, version: str = "") -> Model | None:
        """With no version, it is the newest that any live replica holds."""
        found = None
        for replica in self.replicas.values():
            if replica.up and (model := replica.model(name, version)):
                replica.catalog.used.add(name)
                if found is None or int(model.version) > int(found.version):
                    found = model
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
            await refresh([r for r in reachable if not r.frozen_since], _REFRESH_TIMEOUT)
        if model := self.known(name, version):
            return model
        self.any_live()
        if any(replica.model(name, version) for replica in self.replicas.values()):
            raise Unavailable(f"the replicas that have model {quoted(name)} are down; retry")
        if any(name in replica.statistics.ambiguous for replica in self.live()):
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

    def not_found(
        self, name: str, visible: Callable[[str], bool], other_names: Iterable[str]
    ) -> NotFound:
        hint = nearest(name, filter(visible, self.names().union(other_names) - {name}))
        return NotFound(f"{_unknown(name)} is not found; {hint}")

    async def check_config(self, name: str, seconds_left: float) -> None:
        """Brings the model's config up to date, as far as time and the rate limit allow."""
        asked = [replica for replica in self.holders(name) if not replica.control_is_late]
        if checks := [check for each in asked if (check := each.config_checks.start(name))]:
            await asyncio.wait(checks, timeout=min(seconds_left / 2, _REFRESH_TIMEOUT))

    def versions(self, name: str) -> list[str]:
        found = {v for replica in self.holders(name) for v in replica.catalog.models[name] if v}
        return sorted(found, key=int)

    async def _resolve(self) -> None:
        targets = self._settings.current.triton
        self._addresses = {target: self._addresses.get(target, []) for target in targets}
        self.unresolved = {name: why for name, why in self.unresolved.items() if name in targets}
        await asyncio.gather(*map(self._look_up, self._addresses))
        names = {a: target for target, found in self._addresses.items() for a in found}
        new = names.keys() - self.replicas.keys()
        for address in new:
            host = names[address].rpartition(":")[0].strip("[]")
            self.replicas[address] = Replica(address, host, self._settings, self._changed)
        leaving = self.replicas.keys() - names.keys()
        if new and any(self.replicas[address].up for address in leaving):
            await self._wait_until_usable([self.replicas[address] for address in new])
        for address in leaving:
            self._draining.append(self.replicas.pop(address))
            self._changed()
        self._resolved.set()
        for replica in [r for r in self._draining if not (r.up and self.in_use(r))]:
            self._draining.remove(replica)
            await replica.close()

    async def _wait_until_usable(self, replicas: list[Replica]) -> None:
        """Those that they replace serve meanwhile, so that no request finds none."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_TIMEOUT):
                while not any(replica.up for replica in replicas):
                    await asyncio.sleep(_FIRST_PROBES_TAKE / 10)
            await asyncio.sleep(_FIRST_PROBES_TAKE)

    def _changed(self) -> None:
        self.on_change()
        self.changed.set()

    async def _look_up(self, target: str) -> None:
        host, _, port = target.rpartition(":")
        loop = asyncio.get_running_loop()
        try:
            found = await loop.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            # The name server may be at fault, so keep the addresses that still answer.
            kept = [a for a in self._addresses[target] if self.replicas[a].up]
            self._addresses[target] = kept
            if not kept:
                self.unresolved[target] = f"the name does not resolve ({error})"
            return
        # Prefer IPv4. Otherwise a name with both kinds of address, such as localhost, would count
        # each Triton twice.
        ipv4 = {f"{info[4][0]}:{port}" for info in found if info[0] == socket.AF_INET}
        self._addresses[target] = sorted(ipv4 or {f"[{info[4][0]}]:{port}" for info in found})
        self.unresolved.pop(target, None)


def _unknown(name: str) -> str:
    return f"Request for unknown model: '{quoted(name)[1:-1]}'"
