"""Warns, once each, of what is amiss with an alias's loaded targets."""

from collections.abc import Iterator

from gateway.config.rollout import Aliases
from gateway.routing.aliases import by_weight, difference, listed
from gateway.telemetry.logs import fields, log
from gateway.triton.discovery import PolledCluster


class AliasLog:
    def __init__(self, cluster: PolledCluster) -> None:
        self._cluster = cluster
        self._aliases: Aliases = {}
        self._said: set[tuple[str, str]] = set()

    def review(self, aliases: Aliases) -> None:
        if aliases is not self._aliases:
            same = {name for name, targets in aliases.items() if self._aliases.get(name) == targets}
            self._aliases, self._said = aliases, {each for each in self._said if each[0] in same}
        for name in aliases:
            for problem in self._problems(name):
                if (name, problem) not in self._said:
                    self._said.add((name, problem))
                    log.warning('alias "%s": %s', name, problem, extra=fields(alias=name))

    def _problems(self, name: str) -> Iterator[str]:
        cluster = self._cluster
        if differs := difference(cluster.peek(listed(self._aliases, name))):
            yield f"the signatures of its targets differ, so a request may fit only one: {differs}"
        for model, version in by_weight(self._aliases, name):
            if cluster.holders(model) and not cluster.holders(model, version):
                yield (
                    f'version {version} of "{model}" is not loaded, and gets nothing; check the '
                    "model's version_policy, and load it again"
                )
