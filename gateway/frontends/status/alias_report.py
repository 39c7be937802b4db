"""The aliases in /status, each with its configured and its real split."""

from collections import defaultdict
from typing import Any

from gateway.frontends.directory import Directory
from gateway.frontends.status.figures import NO_TRAFFIC, Grouped
from gateway.frontends.status.model_report import DEGRADED, SERVING, WORST_FIRST, ModelReport
from gateway.routing.aliases import Choice, by_weight, listed
from gateway.telemetry.recent import MINUTE, Count, Traffic


class AliasReport:
    def __init__(self, directory: Directory, traffic: Traffic, models: ModelReport) -> None:
        self._settings, self._tenant = directory.settings, directory.tenant
        self._traffic, self._models = traffic, models

    def aliases(self) -> list[dict[str, Any]]:
        if not (names := list(filter(self._tenant.may_use, self._settings.aliases))):
            return []
        figures = Grouped(self._traffic, lambda series: series.alias or None).figures(history=True)
        by_target = Grouped(self._traffic, lambda s: s[1:] if s.alias and s.version else None)
        went: defaultdict[str, dict[Choice, float]] = defaultdict(dict)
        for (alias, *target), requests in by_target.total(Count.REQUESTS, MINUTE).items():
            if requests:
                went[alias][Choice(*target)] = requests
        return [
            {
                "name": name,
                "state": self._state_of_alias(name),
                **figures.get(name, NO_TRAFFIC),
                "targets": self._targets(name, went[name]),
            }
            for name in names
        ]

    def _state_of_alias(self, name: str) -> str:
        states = [
            self._models.state_of_target(each) for each in by_weight(self._settings.aliases, name)
        ]
        worst = min(states, key=WORST_FIRST.index)
        return DEGRADED if worst not in SERVING and any(s in SERVING for s in states) else worst

    def _targets(self, alias: str, went: dict[Choice, float]) -> list[dict[str, Any]]:
        """An alias that leads to others is shown with the models at the end."""
        wanted = dict.fromkeys(listed(self._settings.aliases, alias), 0.0)
        for choice, share in self._shares(alias, {}).items():
            wanted[choice] = share
        counts: defaultdict[Choice, float] = defaultdict(float)
        for choice, requests in went.items():
            unpinned = Choice(choice.model)
            counts[unpinned if choice not in wanted and unpinned in wanted else choice] += requests
        total = sum(counts.values())
        return [
            {
                "model": choice.model if self._tenant.may_use(choice.model) else None,
                "version": choice.version or None,
                "state": self._models.state_of_target(choice),
                "configured_share": round(wanted.get(choice, 0.0), 4),
                "real_share": round(counts[choice] / total, 4) if total else None,
                "requests": round(counts[choice]),
            }
            for choice in [*wanted, *(each for each in counts if each not in wanted)]
        ]

    def _shares(self, alias: str, known: dict[str, dict[Choice, float]]) -> dict[Choice, float]:
        if alias not in known:
            aliases, shares = self._settings.aliases, defaultdict[Choice, float](float)
            total = sum(target.weight for target in aliases[alias])
            for target in aliases[alias]:
                nested = target.model != alias and target.model in aliases
                below = self._shares(target.model, known) if nested else {Choice(target.model): 1}
                for (model, version), share in below.items():
                    shares[Choice(model, target.version or version)] += (
                        share * target.weight / total
                    )
            known[alias] = shares
        return known[alias]
