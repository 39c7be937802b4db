"""Limits the bytes that requests and their replies hold in one worker. No I/O.

A body is claimed before it is read, and a large reply before Triton is asked for it. A claim that
finds no room takes it from callers that send or read slowly, if that is enough.
"""

from collections import defaultdict

from gateway.admission.priority import Priority
from gateway.admission.transfers import Transfers
from gateway.config.settings import Limits
from gateway.errors import Overloaded

TINY, SMALL = 16 * 1024, 256 * 1024
# How full the budget may get. Large uploads stop early, so that small and urgent ones still fit.
_SHARES = {Priority.HIGH: 1.0, Priority.NORMAL: 7 / 8, Priority.LOW: 1 / 2}
_ONE_MODEL = 3 / 4
# Claims are in classes by size: up to 16 KiB, 256 KiB, 4 MiB, 64 MiB, and above. Each class has
# this much room even in a full budget, so that a few large claims cannot shut out the small.
_EACH_CLASS = 1 / 32
_CLASS_BY_BITS = [min(max(bits - 11, 0) // 4, 4) for bits in range(128)]
# One model's replies. They have the lesser share even in a full budget, because the requests that
# fill it can leave only by being answered.
_REPLIES_AT_MOST, _REPLIES_AT_LEAST = 1 / 2, 1 / 8


class ByteBudget:
    """How much of `limits.max_queued_bytes` is in use."""

    def __init__(self) -> None:
        self.held = 0
        self.by_model: defaultdict[str, int] = defaultdict(int)
        self.replies_by_model: defaultdict[str, int] = defaultdict(int)
        self.by_tenant: defaultdict[str, int] = defaultdict(int)
        self.replies_by_tenant: defaultdict[str, int] = defaultdict(int)
        self.by_class = [0] * 5
        self.transfers = Transfers()


class ByteClaim:
    """One request's part of the budget."""

    def __init__(self, budget: ByteBudget, limits: Limits) -> None:
        self._budget = budget
        self.limits = limits
        self.priority = Priority.NORMAL
        self.model = ""
        self.tenant = ""  # set before the claim grows, and only where tenants are set
        self.size = self.reply = self.total = 0  # of the request, of its reply, and of both
        self._class = 0

    def another(self) -> "ByteClaim":
        """An empty claim that counts against the same model and tenant."""
        other = ByteClaim(self._budget, self.limits)
        other.priority, other.model, other.tenant = self.priority, self.model, self.tenant
        return other

    def assign(self, model: str, priority: Priority) -> None:
        """Counts the claim against this model from now on. Raises if the model has no room."""
        if model == self.model and priority is self.priority:
            return
        if size := self.size:
            self.hold(0, 0)
        self.model, self.priority = model, priority
        if size:
            self.grow(size)

    def grow(self, size: int) -> None:
        """Raises if there is no room for a request of `size` bytes. A lone one always has room."""
        budget, more = self._budget, size - self.size
        if more <= 0:
            return
        if budget.held > self.total:
            limit = self.limits.max_queued_bytes
            small = size <= SMALL and self.priority < Priority.LOW
            over = budget.held + more - limit * (1.0 if small else _SHARES[self.priority])
            model_over = 0.0
            if self.priority > Priority.HIGH and (self.model or not small):
                model_over = budget.by_model[self.model] + more - limit * _ONE_MODEL
            if self.tenant:
                over, model_over = self._over_for_tenant(more, small), 0.0
            if (over > 0 or model_over > 0) and not (
                self._class_has_room(self.total + more) or self._make_room(over, model_over)
            ):
                raise Overloaded(
                    f"the gateway already holds {budget.held} bytes of requests, and has no room "
                    f"for {size} more (limits.max_queued_bytes); retry later",
                    reason="bytes",
                )
        self.hold(size, self.reply)

    def _over_for_tenant(self, more: int, small: bool) -> float:
        """A tenant may hold only about as much as it leaves free, so a flood never takes it all."""
        budget = self._budget
        free = self.limits.max_queued_bytes - budget.held - more
        if not (own := budget.by_tenant[self.tenant] - self.total):
            return -free
        allowed = 2.0 if small else _SHARES[self.priority]
        return (own + self.total + more) / allowed - free

    def reserve_reply(self, size: int) -> bool:
        """Claims room for a reply that is yet to come. A model's lone reply always has room."""
        budget, limit = self._budget, self.limits.max_queued_bytes
        if others := budget.replies_by_model[self.model]:
            over = budget.held + size - limit * _SHARES[min(self.priority, Priority.NORMAL)]
            beyond_least = min(others + size - limit * _REPLIES_AT_LEAST, others)
            beyond_most = min(others + size - limit * _REPLIES_AT_MOST, others)
            if self.tenant and beyond_least > 0 and not self._tenant_has_room(size):
                return False
            if not (
                beyond_least <= 0
                or self._make_room(over, beyond_most, replies=True)
                or self._make_room(0, beyond_least, replies=True)
            ):
                return False
        self.hold(self.size, size)
        return True

    def _tenant_has_room(self, size: int) -> bool:
        """A tenant's replies of all models get one model's share. Its slow callers give way."""
        budget = self._budget
        most = max(self.limits.max_queued_bytes * _REPLIES_AT_MOST - size, 0)
        for transfer in list(budget.transfers.droppable):
            claim = transfer.claim
            ours = claim.tenant == self.tenant and claim.reply and claim is not self
            may = self.priority is not Priority.LOW or transfer.hopeless
            if ours and may and budget.replies_by_tenant[self.tenant] > most:
                budget.transfers.drop(transfer)
        return budget.replies_by_tenant[self.tenant] <= most

    def hold_reply(self, size: int, reply: int) -> None:
        """For a reply that has come. If it overfills the budget, slow callers are dropped."""
        self.hold(size, reply)
        budget = self._budget
        if budget.transfers.droppable and reply > TINY:
            for transfer in list(budget.transfers.droppable):
                if budget.held <= self.limits.max_queued_bytes:
                    break
                budget.transfers.drop(transfer)

    def release(self, keep: int = 0) -> None:
        """Gives everything back but `keep` bytes of reply."""
        self.hold(0, keep)

    def hold(self, size: int, reply: int) -> None:
        """Never refuses. It is for memory that is already in use, or has been freed."""
        budget, total = self._budget, size + reply
        budget.held += total - self.total
        budget.by_model[self.model] += total - self.total
        if self.tenant:
            budget.by_tenant[self.tenant] += total - self.total
        if reply != self.reply:
            budget.replies_by_model[self.model] += reply - self.reply
            if self.tenant:
                budget.replies_by_tenant[self.tenant] += reply - self.reply
        budget.by_class[self._class] -= self.total
        self._class = 0 if total <= TINY else _class_of(total)
        budget.by_class[self._class] += total
        self.size, self.reply, self.total = size, reply, total

    def _class_has_room(self, total: int) -> bool:
        wanted = _class_of(total)
        others = self._budget.by_class[wanted] - self.total * (wanted == self._class)
        room = self.limits.max_queued_bytes * _EACH_CLASS - others
        return total <= room and self.priority < Priority.LOW

    def _make_room(self, over: float, model_over: float, replies: bool = False) -> bool:
        """Frees `over` bytes, and `model_over` of this model's, or else drops nobody.

        With `replies`, only replies count towards the model's bytes.
        """
        transfers, chosen, others = self._budget.transfers, [], self._budget.held - self.total
        for transfer in transfers.droppable:
            claim = transfer.claim
            if claim is self or (self.priority is Priority.LOW and not transfer.hopeless):
                continue
            ours = (claim.reply if replies else claim.total) if claim.model == self.model else 0
            if over > 0 or (ours and model_over > 0):
                chosen.append(transfer)
                over, model_over = over - claim.total, model_over - ours
                others -= claim.total
            elif model_over <= 0:
                break
        if others and (over > 0 or model_over > 0):
            return False
        for transfer in chosen:
            transfers.drop(transfer)
        return True


def _class_of(size: int) -> int:
    return _CLASS_BY_BITS[(size - 1).bit_length()]
