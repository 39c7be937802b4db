"""Decides which replicas a request may go to, and whether it is tried again."""

from gateway.admission.controller import AdmissionController
from gateway.context import RequestContext
from gateway.errors import ReplicaLost
from gateway.routing.attempt import Attempt
from gateway.routing.inflight import InflightAttempts
from gateway.routing.retry import RetryBudget
from gateway.routing.sequences import SequenceRouter
from gateway.routing.stream import new_attempt
from gateway.runtime.state_dir import SharedStateDir
from gateway.telemetry.metrics import Metrics
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request
from gateway.triton import failures
from gateway.triton.cluster import Cluster


class Router:
    def __init__(
        self,
        cluster: Cluster,
        admission: AdmissionController,
        inflight: InflightAttempts,
        state_dir: SharedStateDir,
        metrics: Metrics,
    ) -> None:
        self._cluster = cluster
        self._admission = admission
        self._inflight = inflight
        self._metrics = metrics
        self._sequences = SequenceRouter(cluster, admission, inflight, state_dir)
        self._retries = RetryBudget()

    async def send(
        self, context: RequestContext, model: Model, request: Request, committed: bool = False
    ) -> Attempt:
        """Returns the attempt that was answered. `committed`: part of the request has run."""
        if model.sequence_slots:
            return await self._sequences.send(context, model, request)
        replicas = self._holders(model, context.version) if context.version else None
        may_run_twice = (
            context.settings.for_model(model.name).retry and "sequence_id" not in request.parameters
        )
        self._retries.deposit()
        retried = False
        while True:
            attempt = new_attempt(context, model, request)
            attempt.replicas, attempt.committed = replicas, committed
            attempt.may_run_twice = may_run_twice
            try:
                await self._inflight.send(attempt)
                return attempt
            except (failures.NotSent, failures.ModelGone):  # it has not run, so this is no retry
                if not (replicas := self._untried(attempt)):
                    raise
            except (ReplicaLost, failures.Stopping):
                replicas = self._untried(attempt)
                if retried or not (may_run_twice and replicas and self._retries.withdraw()):
                    raise
                self._metrics.retries(model.name, "replica_lost").inc()
                retried = True
            committed = True

    def _holders(self, model: Model, version: str) -> frozenset[str]:
        return frozenset(replica.address for replica in self._cluster.holders(model.name, version))

    def _untried(self, failed: Attempt) -> frozenset[str] | None:
        """The replicas that are left for the next attempt, or None if none of them is available."""
        allowed = failed.replicas or self._holders(failed.model, failed.version)
        untried = allowed - {failed.address}
        return untried if untried & self._admission.available(failed.model.name) else None
