"""The long-lived objects that the steps use. Each worker builds one set."""

from dataclasses import dataclass

from gateway.admission.budget import ByteBudget
from gateway.admission.controller import AdmissionController
from gateway.admission.cpu import CpuLoad
from gateway.admission.replies import ReplyForecasts
from gateway.capture.recorder import Recorder
from gateway.context.deadline import Deadline
from gateway.demand.estimator import Demand
from gateway.loading.resolver import Resolver
from gateway.pipeline.arrival_order import ArrivalOrder
from gateway.pipeline.step_numbers import StepNumbers
from gateway.pipeline.waiting_room import WaitingRoom
from gateway.rollouts.trials import Trials
from gateway.routing.plans import Plans
from gateway.routing.router import Router
from gateway.routing.sequence_targets import SequenceTargets
from gateway.runtime.fifo import FifoQueues
from gateway.telemetry.logs import Throttle
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.tracing import Tracing
from gateway.tenants.keys import ApiKeys
from gateway.tenants.rates import Rates
from gateway.triton.mirror import MirroredCluster


@dataclass(frozen=True, slots=True, kw_only=True)
class Services:
    """The settings are not here. A step reads them from its request's context."""

    keys: ApiKeys
    rates: Rates
    cluster: MirroredCluster
    resolver: Resolver
    sequence_targets: SequenceTargets
    budget: ByteBudget
    replies: ReplyForecasts
    cpu: CpuLoad
    admission: AdmissionController
    demand: Demand
    waiting_room: WaitingRoom
    router: Router
    plans: Plans
    trials: Trials  # the rollouts that run
    arrival_order: ArrivalOrder  # of steps, until their model is known
    sequences: FifoQueues  # the steps of each sequence, by model
    recorder: Recorder
    step_numbers: StepNumbers
    metrics: Metrics
    tracing: Tracing | None
    log_throttle: Throttle
    far_deadlines: set[Deadline]
