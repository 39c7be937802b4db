"""The problems that only requests show, since the models pass their probes."""

import math
from collections.abc import Callable, Hashable, Iterator
from time import monotonic
from typing import Any

from gateway.frontends.directory import Directory
from gateway.frontends.status.faults import Problem, kind_of, target_label, way_around
from gateway.frontends.status.figures import with_trouble
from gateway.frontends.status.model_report import WELL
from gateway.frontends.status.outlook import Lately, Trouble, lately
from gateway.health import explain
from gateway.routing.aliases import by_weight
from gateway.telemetry.recent import STEP, Series, Traffic
from gateway.tensors.model import model_key

_READ_THE_ERROR = "read its last error in its model's row"


class Requests:
    """What the requests that one viewer may know of have got lately."""

    def __init__(
        self, directory: Directory, traffic: Traffic, relapsed: set[tuple[str, str]]
    ) -> None:
        self._directory, self._traffic, self._now = directory, traffic, monotonic()
        self._unmended: dict[str, float] = {}  # by model key
        for health in directory.worker.health.snapshot.all_models():
            # A probe that failed too, and now passes, has seen it mended.
            if health.ready and health.evidence.error_at > max(
                health.since, health.probes.error_at
            ):
                self._unmended[model_key(health.name, health.version)] = self._now - health.since
        self._unmended |= {model_key(*each): math.inf for each in relapsed}
        self._tenants = self._by(lambda series: series.tenant)
        own = self._tenants.get(directory.tenant.name, Lately()).rate_limited
        self.whole = self._by(lambda _: True).get(True, Lately())._replace(rate_limited=own)

    def _by(
        self, key: Callable[[Series], Hashable], unmended: Callable[[Any], float] = lambda _: 0
    ) -> dict[Any, Lately]:
        troubled = with_trouble(self._traffic, key).items()
        return {each: lately(steps, self._now % STEP, unmended(each)) for each, steps in troubled}

    def by_name(self) -> dict[str, Lately]:
        """A model's include those that came through an alias. An alias hides a model's name."""
        aliases, cluster = self._directory.settings.aliases, self._directory.worker.cluster

        def unmended(name: str) -> float:
            reached = cluster.peek(by_weight(aliases, name))
            return max((self._unmended.get(model.key, 0) for model in reached), default=0)

        def alias_of(series: Series) -> str | None:
            """One that names a version has no alias in its series."""
            return name if (name := series.alias or series.model) in aliases else None

        of_models = self._by(lambda s: None if s.model in aliases else s.model, unmended)
        return of_models | self._by(alias_of, unmended)

    def of_targets(
        self, aliases: list[dict[str, Any]], listed: set[str | None]
    ) -> Iterator[Problem]:
        """A canary's errors are too few to mark its alias. Those `listed` have a problem."""
        settings = self._directory.settings
        for name, target in ((a["name"], each) for a in aliases for each in a["targets"]):
            if target["failing"] and target["configured_share"] and target["model"] not in listed:
                counts = f"it failed {target['errors']} of {target['requests']} in the last minute"
                yield Problem(
                    f'{target_label(target)} fails behind the {kind_of(settings, name)} "{name}"',
                    counts if target["errors"] else "it failed its latest requests",
                    f"{_READ_THE_ERROR}, and {way_around(settings, name)}",
                    model=target["model"],
                    version=target["version"],
                )

    def of_versions(
        self, models: list[dict[str, Any]], listed: set[str | None]
    ) -> Iterator[Problem]:
        """Nor do those of callers who name an old version mark its model."""
        several = {m["name"]: m for m in models if len(m["versions"]) > 1}
        found = self._by(lambda s: (s.model, s.version) if s.model in several else None)
        for name in sorted(several.keys() - listed):
            for version in (v["version"] for v in several[name]["versions"] if v["state"] in WELL):
                if errors := found.get((name, version), Lately()).errors:
                    label = f'model "{name}" version {version}'
                    yield self._of(label, Lately(errors), name, version)

    def of_name(self, name: str, got: Lately) -> Problem:
        kind = kind_of(self._directory.settings, name)
        return self._of(f'{kind} "{name}"', got, name if kind == "model" else None)

    def of_whole(self) -> Problem:
        problem = self._of("the gateway", self.whole)
        problem.fix = "read the log, which says why"
        return problem

    def of_no_triton(self) -> Problem:
        problem = self.of_whole()
        problem.what = "no Triton came in time for the latest requests"
        problem.fix = "check the autoscaler, and that timeout_ms allows for the start of a Triton"
        return problem

    def _of(
        self, label: str, got: Lately, model: str | None = None, version: str | None = None
    ) -> Problem:
        worst = max(filter(None, (got.errors, got.overloaded)), key=lambda each: each.share)
        whose = "its" if self._directory.tenant.sees_errors else "your"
        verb, fix, callers_fix = "fails", f"{_READ_THE_ERROR}, or in the log", ""
        if worst is got.overloaded:
            verb, fix = "refuses", "give it more instances or replicas, or send it less"
            callers_fix = "send less, or give requests a longer deadline"
        what = f"{label} {verb} {worst.share:.0%} of {whose} requests"
        problem = self._problem(what, worst, fix, callers_fix)
        problem.model, problem.version = model, version
        return problem

    def of_own_rate(self) -> Iterator[Problem]:
        if over := self.whole.rate_limited:
            what = f"{over.share:.0%} of your requests are refused as over your rate"
            fix = "send less, or raise requests_per_second"
            yield self._problem(what, over, fix, "send less, or ask an admin for a higher rate")

    def of_other_rates(self) -> Iterator[Problem]:
        """Only an admin's traffic has other tenants' requests."""
        for name, got in sorted(self._tenants.items()):
            if (over := got.rate_limited) and name != self._directory.tenant.name:
                what = f'tenant "{name}" has {over.share:.0%} of its requests refused for its rate'
                fix = f"have it send less, or raise tenants.{name}.requests_per_second"
                yield self._problem(what, over, fix)

    def _problem(self, what: str, trouble: Trouble, fix: str, callers_fix: str = "") -> Problem:
        reason = f"that is {trouble.bad} of the latest {trouble.requests}"
        since = explain.wall_time(self._now - trouble.lasted)
        return Problem(what, reason, fix, since, callers_fix=callers_fix)
