"""The body of /health/deep."""

from collections.abc import Callable
from time import monotonic

from gateway.health import explain
from gateway.health.snapshot import HealthSnapshot, ReplicaHealth
from gateway.health.state import ModelHealth
from gateway.tenants.tenant import Tenant


def describe_problem(snapshot: HealthSnapshot, address: str, key: str, quote: bool) -> str:
    replica = snapshot.replicas[address]
    health = replica.models[key]
    why = f"is {explain.summary(health, quote)}"
    if health.ready:
        why = "has not answered its probe" if health.probes.last_ok else "failed its probe"
    return f"{explain.label(health, replica.newest()[health.name] is health)} on {address} {why}"


def describe_replica(
    replica: ReplicaHealth, shown: Callable[[str], bool], tenant: Tenant
) -> dict[str, object]:
    """Each model is described by its newest version, and lists all of them under `versions`."""
    versions: dict[str, dict[str, object]] = {}
    for health in replica.models.values():
        if shown(health.name):
            versions.setdefault(health.name, {})[health.version] = _describe(health, tenant)
    newest, since = replica.newest(), explain.wall_time(replica.since)
    return {
        "up": replica.up,
        "since": since,
        "last_error": replica.problem or None,
        "last_error_at": since if replica.problem else None,
        "models": {
            name: {**_describe(newest[name], tenant), "versions": each}
            for name, each in versions.items()
        },
    }


def _describe(health: ModelHealth, tenant: Tenant) -> dict[str, object]:
    probes, quote = health.probes, tenant.sees_errors
    of_request = explain.request_error(health, tenant.admin, quote)
    errors = [
        (probes.error_at, probes.error, "probe"),
        (health.evidence.error_at, of_request, "request"),
    ]
    at, error, source = max((each for each in errors if each[1]), default=(0.0, None, None))
    return {
        "version": health.version,
        "state": health.state,
        "since": explain.wall_time(health.since),
        "cause": health.cause,
        "reason": explain.reason(health, quote),
        "fix": explain.fix(health) or None,
        "summary": explain.summary(health, quote),
        "ejected": health.evidence.ejected,
        "requests_served": health.evidence.served,
        "requests_failed": health.evidence.failed,
        "probed_at": explain.wall_time(probes.ended) if probes.ended else None,
        "probe_age_ms": round((monotonic() - probes.ended) * 1000) if probes.ended else None,
        "latency_ms": None if probes.latency is None else round(probes.latency * 1000, 2),
        "transport": probes.transport,
        "last_error": error if quote or not error else explain.WITHHELD,
        "last_error_at": explain.wall_time(at) if error else None,
        "last_error_from": source,
    }
