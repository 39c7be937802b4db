"""Repeats another gateway's load or unload on the replicas that it does not have."""

import contextlib
from time import monotonic

from gateway.errors import GatewayError
from gateway.loading.admin import WAITS_FOR_ROOM
from gateway.loading.events import Why
from gateway.loading.loader import Loader
from gateway.loading.unloads import Unloads
from gateway.loading.words import News
from gateway.runtime.background import BackgroundTasks
from gateway.triton.discovery import PolledCluster
from gateway.triton.poller import PolledReplica


class Following:
    """What is merely missing on a replica is left to `Upkeep`."""

    def __init__(self, cluster: PolledCluster, loader: Loader, unloads: Unloads) -> None:
        self._cluster, self._loader, self._unloads = cluster, loader, unloads
        self._background = BackgroundTasks()
        loader.fleet.words.on_news.append(self._follow)

    def _follow(self, news: News) -> None:
        name, word, live = news.name, news.word, self._cluster.live()
        entries, holders = self._loader.ledger.current, self._cluster.holders(name)
        if word.wanted is False:
            if (holders or name in entries.being_loaded()) and name not in entries.unloading:
                self._unloads.follow(name, live, word.dependents)
        elif news.is_live:
            peers = self._loader.fleet.peers
            if own := [each for each in holders if not peers.has_replica(word.by, each.address)]:
                self._background.start(self._renew(news, own))

    async def _renew(self, news: News, replicas: list[PolledReplica]) -> None:
        """A load of a model that is loaded takes up its new files."""
        name, loader = news.name, self._loader
        if news.was_unloaded:
            await self._unloads.follow(name, replicas, news.word.dependents, in_any_case=True)
        give_up_at = monotonic() + WAITS_FOR_ROOM
        async with loader.lock(name):
            for replica in replicas if news.word.wanted else ():
                if loader.ledger.current.wanted.get(name):
                    with contextlib.suppress(GatewayError):  # `Upkeep` tries again
                        await loader.load(
                            name, [replica], Why.RESTORE, lambda: monotonic() < give_up_at
                        )
