"""The aliases in /status, each with its configured and its real split."""

from collections import defaultdict
from typing import Any

from gateway.frontends.directory import Directory
from gateway.frontends.status.figures import IDLE, NO_TRAFFIC, Grouped, with_trouble
from gateway.frontends.status.model_report import DEGRADED, SERVING, WELL, WORST_FIRST, ModelReport
from gateway.frontends.status.outlook import lately
from gateway.routing.aliases import Choice, by_weight, listed
from gateway.telemetry.recent import MINUTE, Count, Series, Traffic

Targets = dict[Choice, dict[str, Any]]


class AliasReport:
    def __init__(
        self, directory: Directory, traffic: Traffic, judged: Traffic, models: ModelReport
    ) -> None:
        """`judged` is the part of the traffic that says whether a target fails."""
        self._settings, self._tenant = directory.settings, directory.tenant
        self._traffic, self._judged, self._models = traffic, judged, models

    def aliases(self) -> list[dict[str, Any]]:
        if not (names := list(filter(self._tenant.may_use, self._settings.aliases))):
            return []
        figures = Grouped(self._traffic, lambda series: series.alias or None).figures(history=True)
        targets = self._targets(names)
        return [
            {
                "name": name,
                "state": self._state_of_alias(name, targets[name]),
                **figures.get(name, NO_TRAFFIC),
                "targets": list(targets[name].values()),
            }
            for name in names
        ]

    def _state_of_alias(self, name: str, targets: Targets) -> str:
        shares = self._shares(name, {})
        states = [targets[choice]["state"] for choice, share in shares.items() if share]
        worst = min(states, key=WORST_FIRST.index)
        serving = by_weight(self._settings.aliases, name)  # with those that only stand by
        serves = any(self._models.state_of_target(each) in SERVING for each in serving)
        return DEGRADED if worst not in SERVING and serves else worst

    def _targets(self, names: list[str]) -> dict[str, Targets]:
        """An alias that leads to others is shown with the models at the end."""
        wanted = {
            name: dict.fromkeys(listed(self._settings.aliases, name), 0.0) | self._shares(name, {})
            for name in names
        }

        def target_of(series: Series) -> tuple[str, Choice] | None:
            if not (series.alias in wanted and series.version):
                return None
            ran, unpinned = Choice(series.model, series.version), Choice(series.model)
            is_unpinned = ran not in wanted[series.alias] and unpinned in wanted[series.alias]
            return series.alias, unpinned if is_unpinned else ran

        grouped = Grouped(self._traffic, target_of)
        requests, errors = (grouped.total(n, MINUTE) for n in (Count.REQUESTS, Count.ERRORS))
        troubled = with_trouble(self._judged, target_of)
        failing = {each for each, steps in troubled.items() if lately(steps).errors}
        figures, totals = grouped.figures(), defaultdict[str, float](float)
        for (name, choice), count in requests.items():
            totals[name] += count
            if count:
                wanted[name].setdefault(choice, 0.0)

        def describe(name: str, choice: Choice) -> dict[str, Any]:
            own, state = figures.get((name, choice), IDLE), self._models.state_of_target(choice)
            served, failed = (round(each.get((name, choice), 0)) for each in (requests, errors))
            # An only target's errors are those of its alias.
            fails = (name, choice) in failing and wanted[name][choice] < 1
            return {
                "model": choice.model if self._tenant.may_use(choice.model) else None,
                "version": choice.version or None,
                "state": DEGRADED if fails and state in WELL else state,
                "failing": fails,
                "configured_share": round(wanted[name][choice], 4),
                "real_share": round(served / totals[name], 4) if totals[name] else None,
                "requests": served,
                "errors": failed,
                **{key: own[key] for key in ("mean_ms", "p50_ms", "p99_ms")},
            }

        return {name: {each: describe(name, each) for each in wanted[name]} for name in names}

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
