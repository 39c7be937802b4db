"""How much of one model each tenant has had, over all workers. No I/O.

A tenant's *virtual time* is the model's time that it has used, divided by its share. The tenant
with the least goes next. A call is charged an estimate when it is sent, and corrected when it
ends. A tenant that returns from a pause is moved up to the others, so it saves nothing up.
"""

import math
from collections.abc import MutableSequence
from dataclasses import dataclass

from gateway.admission.job import Permit
from gateway.admission.priority import Priority
from gateway.config.settings import Settings
from gateway.runtime.shared_numbers import MAX_WORKERS, Numbers

_FIRST_ESTIMATE = 0.001  # seconds for an item
_LEARNING_RATE = 0.2
# In usual calls. A worker's tenant may be so far ahead of one that waits in another worker, and a
# tenant whose queue was empty for a moment may be so far behind.
_LEAD, _CREDIT = 2, 4
_WAITER_EXPIRES = 0.25  # so that a frozen or dead worker does not hold up the others
# The layout of the model's shared block. Each worker then has two numbers: see `announce`.
_PRESENT, _USUAL_STEP, _WORKERS, _WAITERS = range(4)


@dataclass(eq=False, slots=True)
class Account:
    time: MutableSequence[float]  # one shared number: the virtual time
    seconds_per_item: float
    share: float = 1.0

    @property
    def time_per_item(self) -> float:
        return self.seconds_per_item / self.share


class Shares:
    def __init__(self, numbers: Numbers, model_key: str) -> None:
        self._numbers, self._model_key = numbers, model_key
        self._block = numbers.block(_WAITERS + 2 * MAX_WORKERS, "shares", model_key)
        self._block[_WORKERS] = max(self._block[_WORKERS], numbers.row + 1)
        self._own = _WAITERS + 2 * numbers.row
        self._accounts: dict[str, Account] = {}
        self._seconds_per_item = _FIRST_ESTIMATE  # of the latest call, for a new tenant

    @property
    def present(self) -> float:
        """The virtual time up to which turns have been given."""
        return self._block[_PRESENT]

    def account(self, tenant: str, settings: Settings) -> Account:
        if not (account := self._accounts.get(tenant)):
            time = self._numbers.block(1, "virtual time", self._model_key, tenant)
            account = self._accounts[tenant] = Account(time, self._seconds_per_item)
        own = settings.tenants.get(tenant)
        account.share = own.share if own else 1.0
        return account

    def resume(self, account: Account) -> None:
        """For a tenant that has had nothing waiting."""
        block = self._block
        account.time[0] = max(account.time[0], block[_PRESENT] - _CREDIT * block[_USUAL_STEP])

    def charge(self, permit: Permit) -> None:
        """For a call that is sent."""
        account, block = self.account(permit.lead.tenant, permit.lead.settings), self._block
        if permit.lead.priority is Priority.URGENT:  # it has skipped the order
            self.resume(account)
        else:
            block[_PRESENT] = max(block[_PRESENT], account.time[0])
        permit.charged = account.seconds_per_item * permit.work
        self._add(permit, permit.charged)

    def correct(self, permit: Permit) -> None:
        """For a call that has ended."""
        block, account = self._block, self.account(permit.lead.tenant, permit.lead.settings)
        self._add(permit, permit.seconds - permit.charged)
        self._seconds_per_item = max(permit.seconds / permit.work, 1e-7)
        account.seconds_per_item += _LEARNING_RATE * (
            self._seconds_per_item - account.seconds_per_item
        )
        step = permit.seconds / account.share
        block[_USUAL_STEP] += _LEARNING_RATE / 4 * (step - block[_USUAL_STEP])

    def announce(self, time: float | None, now: float) -> None:
        """Tells the other workers the least virtual time that waits here. Repeat it meanwhile."""
        self._block[self._own] = -math.inf if time is None else now
        self._block[self._own + 1] = time or 0.0

    def is_ahead_of_other_workers(self, account: Account, now: float) -> bool:
        block = self._block
        least = account.time[0] - _LEAD * block[_USUAL_STEP]
        for at in range(_WAITERS, _WAITERS + 2 * int(block[_WORKERS]), 2):
            if at != self._own and block[at] > now - _WAITER_EXPIRES and block[at + 1] < least:
                return True
        return False

    def _add(self, permit: Permit, seconds: float) -> None:
        payers = permit.rows_by_tenant()
        rows = sum(payers.values())
        for tenant, own in payers.items():
            account = self.account(tenant, permit.lead.settings)
            if tenant != permit.lead.tenant:
                self.resume(account)
            account.time[0] += seconds * own / rows / account.share
