"""The coordinator's replicas: it resolves the configured names, and polls each address."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterable
from time import monotonic

from gateway.config.live import LiveSettings
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.hub import Hub
from gateway.triton.cluster import Cluster
from gateway.triton.configs import ConfigUse
from gateway.triton.poller import PolledReplica
from gateway.triton.published import CHECK_CONFIG, RECHECK, REFRESH, REPLICAS, UNRESOLVED
from gateway.triton.replica import refresh

_RESOLVE_EVERY = 2.0
_FIRST_POLLS_TAKE = 4.0  # at most; a silent replica or name server must not hold up the start
_FIRST_PROBES_TAKE, _COMES_UP_WITHIN = 0.4, 1.0
_USE_LASTS = 10.0


class PolledCluster(Cluster[PolledReplica]):
    def __init__(self, settings: LiveSettings, hub: Hub) -> None:
        super().__init__()
        # Is told after each poll whether the replicas or their models have changed.
        self.on_poll: Callable[[bool], None] = lambda changed: None
        self.resolve_now = asyncio.Event()  # set it when the addresses have changed
        self.unresolved = dict(hub.board.get(UNRESOLVED))
        self._settings, self._board = settings, hub.board
        self._use = ConfigUse(on_change=self._config_changed)
        self._addresses: dict[str, list[str]] = {}  # what each configured name resolves to
        self._resolved = asyncio.Event()
        self._background = BackgroundTasks()
        for address, state in list(hub.board[REPLICAS].items()):
            self._addresses.setdefault(state.target, []).append(address)
            self._add(address, state.target)
        hub.handlers.add(REFRESH, self._refresh)
        hub.handlers.add(RECHECK, self._recheck)
        hub.handlers.add(CHECK_CONFIG, self._check_config)

    async def start(self) -> None:
        """Waits briefly for the first polls. A worker that knows no models would refuse callers."""
        self._background.repeat("name lookup", _RESOLVE_EVERY, self._resolve, self.resolve_now)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_POLLS_TAKE):
                await self._resolved.wait()
                unpolled = [each for each in self.replicas.values() if not each.polled_at]
                await asyncio.gather(*(each.refresh() for each in unpolled))

    def note_use(self, names: Iterable[str]) -> None:
        self._use.used_at |= dict.fromkeys(names, monotonic())

    async def _refresh(self, address: str) -> None:
        if replica := self.replicas.get(address):
            await refresh([replica])

    def _recheck(self, address: str, found_down: bool) -> None:
        if replica := self.replicas.get(address):
            replica.suspect |= found_down
            replica.recheck()

    async def _check_config(self, address: str, name: str) -> None:
        if replica := self.replicas.get(address):
            await replica.check_config(name)

    def _config_changed(self, name: str) -> None:
        for replica in self.replicas.values():
            replica.configs.stale.add(name)

    def _add(self, address: str, target: str) -> None:
        self.replicas[address] = PolledReplica(
            address, target, self._settings, self._board, self._use, lambda c: self.on_poll(c)
        )

    async def _resolve(self) -> None:
        targets, lately = self._settings.current.triton, monotonic() - _USE_LASTS
        self._addresses = {target: self._addresses.get(target, []) for target in targets}
        self.unresolved = {name: why for name, why in self.unresolved.items() if name in targets}
        await asyncio.gather(*map(self._look_up, self._addresses))
        self._board.set(UNRESOLVED, dict(self.unresolved))
        names = {a: target for target, found in self._addresses.items() for a in found}
        new = [address for address in names if address not in self.replicas]
        for address in new:
            self._add(address, names[address])
        leaving = self.replicas.keys() - names.keys()
        if new and any(self.replicas[address].up for address in leaving):
            await self._wait_until_usable([self.replicas[address] for address in new])
        gone = [self.replicas.pop(address) for address in leaving]
        for replica in gone:
            replica.withdraw()
        self._use.replicas = max(len(self.live()), 1)
        self._use.used_at = {name: at for name, at in self._use.used_at.items() if at > lately}
        self._resolved.set()
        self.on_poll(bool(gone))
        for replica in gone:
            await replica.close()

    async def _wait_until_usable(self, replicas: list[PolledReplica]) -> None:
        """Those that they replace serve meanwhile, so that no request finds none."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_COMES_UP_WITHIN):
                while not any(replica.up for replica in replicas):
                    await asyncio.sleep(_FIRST_PROBES_TAKE / 10)
            await asyncio.sleep(_FIRST_PROBES_TAKE)

    async def _look_up(self, target: str) -> None:
        host, _, port = target.rpartition(":")
        loop = asyncio.get_running_loop()
        try:
            found = await loop.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            # The name server may be at fault, so keep the addresses that still answer.
            kept = [
                a for a in self._addresses[target] if a in self.replicas and self.replicas[a].up
            ]
            self._addresses[target] = kept
            if not kept:
                self.unresolved[target] = f"the name does not resolve ({error})"
            return
        # Prefer IPv4. Otherwise a name with both kinds of address, such as localhost, would count
        # each Triton twice.
        ipv4 = {f"{info[4][0]}:{port}" for info in found if info[0] == socket.AF_INET}
        self._addresses[target] = sorted(ipv4 or {f"[{info[4][0]}]:{port}" for info in found})
        self.unresolved.pop(target, None)
