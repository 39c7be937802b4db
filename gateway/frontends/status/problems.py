"""Says why the gateway is unwell, in words that one tenant may read."""

from gateway.health import explain
from gateway.health.view import NO_COORDINATOR, HealthView
from gateway.tenants.tenant import Tenant


def problem_for(tenant: Tenant, monitor: HealthView, problem: str) -> str:
    """`problem` may name any model and quote its error. So most tenants get it told anew."""
    if (
        problem in ("", NO_COORDINATOR)
        or monitor.draining
        or (tenant.sees_errors and tenant.has_all_models)
    ):
        return problem
    snapshot = monitor.snapshot
    if not any(replica.up for replica in snapshot.replicas.values()):
        return "no Triton is reachable"
    for name in sorted(filter(tenant.may_use, snapshot.names())):
        if (health := snapshot.best(name)) and not health.ready:
            return f'model "{name}" is {health.state}: {explain.reason(health, tenant.sees_errors)}'
    return "unavailable; the gateway's log says why"
