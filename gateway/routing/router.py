"""Which replicas a request may go to, and whether it may be tried again."""

from time import monotonic

from gateway.admission.controller import AdmissionController
from gateway.admission.priority_queue import QueueEntry
from gateway.config.settings import Settings
from gateway.context import Priority
from gateway.errors import InvalidRequest, ReplicaLost
from gateway.routing import sequences
from gateway.routing.attempt import Attempt
from gateway.routing.inflight import InflightAttempts
from gateway.routing.retry import RetryBudget
from gateway.runtime.state_dir import SharedStateDir
from gateway.telemetry.metrics import Metrics
from gateway.triton import failures
from gateway.triton.cluster import Cluster
from gateway.triton.transport import Job


class Router:
    def __init__(
        self,
        settings: Settings,
        cluster: Cluster,
        admission: AdmissionController,
        inflight: InflightAttempts,
        state_dir: SharedStateDir,
        metrics: Metrics,
    ) -> None:
        self._settings = settings
        self._cluster = cluster
        self._admission = admission
        self._inflight = inflight
        self._metrics = metrics
        self._homes = sequences.SequenceTable(state_dir.path("sequences"))
        self._retries = RetryBudget()

    async def send(self, job: Job, committed: bool = False) -> Attempt:
        """Returns once the first response is there. `committed`: part of it has already run."""
        model = job.model
        cost = job.request.rows if model.mixes_requests and not model.decoupled else 1
        entry = QueueEntry(job.context.deadline, job.context.priority, cost, committed=committed)
        if job.version:
            entry.replicas = self._holders(job)
        if model.sequence_slots:
            return await self._send_in_sequence(job, entry)
        job.may_run_twice = (
            self._settings.for_model(model.name).retry
            and "sequence_id" not in job.request.parameters
        )
        self._retries.earn()
        retried = False
        while True:
            try:
                return await self._inflight.launch(job, entry)
            except (failures.NotSent, failures.ModelGone):
                if not self._aim_elsewhere(job, entry):
                    raise
            except (ReplicaLost, failures.Stopping):
                may_retry = job.may_run_twice and not retried and self._aim_elsewhere(job, entry)
                if not (may_retry and self._retries.spend()):
                    raise
                self._metrics.retries(model.name, "replica_lost").inc()
                retried = True

    def _holders(self, job: Job) -> list[str]:
        return [replica.address for replica in self._cluster.holders(job.model.name, job.version)]

    def _aim_elsewhere(self, job: Job, entry: QueueEntry) -> bool:
        untried = self._holders(job) if entry.replicas is None else entry.replicas
        entry.replicas = [address for address in untried if address != job.last_replica]
        entry.committed = True
        gate = self._admission.by_model.get(job.model.name)
        return gate is not None and gate.serves(entry)

    async def _send_in_sequence(self, job: Job, entry: QueueEntry) -> Attempt:
        name, parameters = job.model.name, job.request.parameters
        sequence = parameters.get("sequence_id")
        if not sequence or isinstance(sequence, bool | float):
            raise InvalidRequest(
                f'model "{name}" keeps state, so it needs the parameter sequence_id: a string, or '
                "a whole number above 0"
            )
        starts = parameters.get("sequence_start") is True
        gate = self._admission.serving(name, entry)
        up = self._holders(job)
        order = [a for a in sequences.ranked(sequence, up) if gate.capacities[a].healthy]
        home = None if starts else self._homes.find(name, sequence, up, monotonic())
        if home is not None:
            order = [home] if home else []  # any other could only have an older one of that id
        if not starts:
            entry.priority, entry.next_step, entry.committed = Priority.URGENT, True, True
        # It may have lived on a replica that cannot be asked.
        lost = home is not None or len(order) < sum(
            replica.model(name, job.version) is not None
            for replica in self._cluster.replicas.values()
        )
        for address in order:
            entry.replicas = [address]
            try:
                attempt = await self._inflight.launch(job, entry)
            except failures.SequenceUnknown as error:  # it did not run
                if address == order[-1] and not lost:
                    raise InvalidRequest(
                        f"{error.message}; it never began, has ended or idled out, or its state "
                        "was lost with its replica: begin it with sequence_start"
                    ) from None
            except (failures.NotSent, failures.ModelGone):
                if not starts or address == order[-1]:
                    raise
            else:
                ended = parameters.get("sequence_end") is True
                expiry = 0 if ended else monotonic() + job.model.sequence_idle
                self._homes.note(name, sequence, address, expiry)
                return attempt
        if home is not None:  # until it is begun again, a retry of the step must fail as well
            self._homes.note(name, sequence, "", monotonic() + job.model.sequence_idle)
        raise ReplicaLost(
            "the replica that held this sequence was lost, and its state with it; this step did "
            "not run: begin again with sequence_start"
        )
