"""Shares a bounded waiting room among tenants, so that one flood cannot shut the others out."""

from gateway.admission.entry import Priority


class Occupancy:
    def __init__(self) -> None:
        self.total = 0
        self.by_tenant: dict[str, int] = {}

    def add(self, tenant: str) -> None:
        self.total += 1
        self.by_tenant[tenant] = self.by_tenant.get(tenant, 0) + 1

    def remove(self, tenant: str) -> None:
        self.total -= 1
        if left := self.by_tenant.pop(tenant) - 1:
            self.by_tenant[tenant] = left

    def is_full_for(self, tenant: str, priority: Priority, limit: int) -> bool:
        """There is as much room again, for tenants that hold less than their part.

        High priority may use it too, since it would displace others in the model's queue.
        """
        own, tenants = self.by_tenant.get(tenant, 0), len(self.by_tenant)
        if self.total < limit:
            return False
        if own * (tenants + 1) < limit:
            return self.total >= 2 * limit
        return priority > Priority.HIGH or self.total >= 2 * limit - limit // 4
