"""The large responses that were given up while gRPC was still sending them.

gRPC's Python server cannot cancel a call. It keeps such a response until the caller reads it,
cancels the call or loses its connection. Closing a connection that several tenants share would fail
them all. So there the response stays in the byte budget, and its tenant is kept from adding more.
"""

import asyncio
from collections import Counter

from gateway.admission.budget import ByteBudget, ByteClaim
from gateway.context import RequestContext
from gateway.errors import Overloaded
from gateway.frontends.grpc.connections import Connection, Connections

# Shares of limits.max_queued_bytes.
_REFUSE_TENANT_AT = 1 / 8
_CLOSE_AT = 7 / 8


class Unread:
    def __init__(self, budget: ByteBudget, connections: Connections) -> None:
        self._budget, self._connections = budget, connections
        self._kept: dict[ByteClaim, Connection] = {}
        self._by_tenant = Counter[str]()
        self.requests: dict[RequestContext, Connection] = {}  # those in the pipeline

    def refusal(self, context: RequestContext, connection: Connection) -> Overloaded | None:
        size = self._by_tenant.get(context.tenant.name, 0)
        if (
            not connection.shared
            or size <= context.claim.limits.max_queued_bytes * _REFUSE_TENANT_AT
        ):
            return None
        return Overloaded(
            f"this tenant has left {size} bytes of responses unread (limits.max_queued_bytes); "
            "read them or cancel their calls, and then retry",
            reason="bytes",
        )

    def give_up(
        self,
        context: RequestContext,
        size: int,
        connection: Connection,
        handler: asyncio.Task[object],
    ) -> None:
        """`handler` is the call's task, which ends when gRPC has let go of the response."""
        if not connection.shared:
            self._connections.close(connection)
            return
        # It is no model's reply any more, so that it does not use up the room for those.
        claim = ByteClaim(self._budget, context.settings.limits)
        claim.tenant = context.tenant.name
        claim.hold(0, size)
        self._kept[claim] = connection
        self._by_tenant[claim.tenant] += size
        handler.add_done_callback(lambda _: self._release(claim))
        # Not at once: the budget may be in the middle of handing out room.
        asyncio.get_running_loop().call_soon(self._enforce, claim.limits.max_queued_bytes)

    def _release(self, claim: ByteClaim) -> None:
        del self._kept[claim]
        self._by_tenant -= Counter({claim.tenant: claim.total})
        claim.release()

    def _enforce(self, limit: int) -> None:
        for context, connection in self.requests.items():
            if not context.progress.sent and (refusal := self.refusal(context, connection)):
                context.deadline.interrupt(refusal)
        if len(self._kept) > 1 and self._by_tenant.total() > limit * _CLOSE_AT:
            sizes = Counter[Connection]()
            for claim, connection in self._kept.items():
                sizes[connection] += claim.total
            self._connections.close(max(sizes, key=sizes.__getitem__))
