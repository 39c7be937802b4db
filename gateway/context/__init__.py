"""One caller's request, as a few parts. Each has one writer, and every step may read it."""

from time import monotonic
from typing import Any

from gateway.admission.budget import ByteBudget, ByteClaim
from gateway.admission.priority import Priority
from gateway.admission.replies import ReplyForecast
from gateway.capture.recording import Recording
from gateway.config.settings import Settings
from gateway.context.caller import Caller
from gateway.context.deadline import Deadline
from gateway.context.progress import Progress
from gateway.context.target import Target
from gateway.demand.offers import Offer
from gateway.runtime.fifo import Position
from gateway.tenants.tenant import NOBODY
from gateway.triton.restrictions import FULL_ACCESS


class RequestContext:
    # steps/authenticate.py
    tenant = NOBODY
    subject = ""  # of its token
    access = FULL_ACCESS  # unless Triton restricts calls, and no keys are set
    priority = Priority.NORMAL  # as far as the tenant may have what the caller asked for
    # steps/record.py
    span: Any = None
    trace_headers: tuple[tuple[str, str], ...] = ()  # for Triton
    # steps/order.py
    position: Position | None = None  # among the steps that must stay in order
    # steps/restrict.py
    sequence_ids: tuple[int | str, int | str] | None = None  # as given, and in Triton
    # lifecycle.py, for steps/rollout.py
    answered: Any = None  # what a shadow needs
    # steps/admit.py
    forecast: ReplyForecast | None = None  # of its reply's size
    body_size = 0  # once it has been read
    # steps/capture.py
    recording: Recording | None = None  # set once it is decoded, if it is being captured
    is_captured = False  # its record is on its way to the disk
    capture_draw: float | None = None  # it is in the sample if this is below the model's share
    # steps/offer.py
    is_demand = False  # until its key, its priority and its rate have been checked
    offer: Offer | None = None

    def __init__(self, caller: Caller, settings: Settings, budget: ByteBudget) -> None:
        self.settings = settings  # the one snapshot that this request sees
        self.caller = caller  # the front end
        self.target = Target()  # steps/resolve.py
        self.progress = Progress(monotonic())  # routing/call.py
        # These two keep their own rules, and any step may call their methods.
        self.deadline = Deadline(self.progress, settings)
        self.claim = ByteClaim(budget, settings.limits)
