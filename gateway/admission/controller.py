"""A gate for each model, with lanes that follow the replicas and their health."""

import asyncio
import contextlib
import math
from time import monotonic

from gateway.admission.capacity import Lane, Permit
from gateway.admission.cpu import Cpu
from gateway.admission.limit import Limit
from gateway.admission.max_inflight import SharedCap
from gateway.admission.model_queue import Gate
from gateway.admission.priority_queue import Ticket
from gateway.config.settings import Settings
from gateway.context import Call
from gateway.errors import HungUp, Unavailable
from gateway.runtime.state_dir import Runtime
from gateway.tensors.model import Model
from gateway.triton.cluster import Fleet
from gateway.triton.replica import Replica

_CAP_POLL = 0.001
_LONGEST_HOLD = 3.0


class Gates:
    def __init__(self, settings: Settings, fleet: Fleet, runtime: Runtime, cpu: Cpu) -> None:
        self.by_model: dict[str, Gate] = {}
        self._settings = settings
        self._fleet = fleet
        self._runtime = runtime
        self._cpu = cpu
        self._sick: dict[tuple[str, str], str] = {}  # by replica and model: why
        self._unheld: set[str] = set()
        self._health_changed = asyncio.Event()
        self._beats: dict[str, int] = {}
        self._polled: set[Gate] = set()

    def set_health(self, sick: dict[tuple[str, str], str], unheld: set[str]) -> None:
        """Callers of models outside `unheld` wait, as a probe that may be refused is under way."""
        if (sick, unheld) != (self._sick, self._unheld):
            self._sick, self._unheld = sick, unheld
            self._health_changed.set()
            self._health_changed = asyncio.Event()
            self.follow_fleet()

    def follow_fleet(self) -> None:
        for replica in self._fleet.live():
            fresh = self._beats.get(replica.address) != replica.beats
            for versions in replica.catalog.models.values():
                lane = self._lane(replica, versions[""])
                if fresh and (timing := replica.catalog.timing(versions[""])):
                    lane.limit.adapt(timing, lane.was_reached)
                    lane.was_reached = False
        self._beats = {replica.address: replica.beats for replica in self._fleet.live()}
        for name, gate in list(self.by_model.items()):
            self._update(name, gate)

    def _lane(self, replica: Replica, model: Model) -> Lane:
        settings = self._settings.for_model(model.name)
        if model.name not in self.by_model:
            max_wait = (settings.max_queue_ms or self._settings.max_queue_ms or math.inf) / 1000
            max_queued = self._settings.limits.max_queued_requests
            gate = Gate(model.name, monotonic, max_queued, max_wait, self._cpu.wait)
            self.by_model[model.name] = gate
        lanes = self.by_model[model.name].lanes
        if replica.address not in lanes:
            lanes[replica.address] = Lane(replica.address, Limit(model))
            if settings.max_inflight:
                path = self._runtime.path("cap", replica.address, model.name)
                lanes[replica.address].cap = SharedCap(path, settings.max_inflight, monotonic)
        lane = lanes[replica.address]
        if lane.limit.model != model:
            lane.limit = Limit(model)
        return lane

    def _update(self, name: str, gate: Gate) -> None:
        holders = {replica.address for replica in self._fleet.holders(name)}
        closed = False
        for address, lane in list(gate.lanes.items()):
            was = lane.present, lane.healthy
            lane.present, lane.healthy = address in holders, (address, name) not in self._sick
            closed |= was != (lane.present, lane.healthy)
            if not lane.present and not lane.inflight:
                del gate.lanes[address]
                if lane.cap:
                    lane.cap.close()
        for ticket in [t for t in gate.queue if not gate.serves(t)] if closed else ():
            gate.refuse(ticket, self.unavailable(name))
        gate.dispatch()
        if not gate.lanes:
            del self.by_model[name]

    def serving(self, name: str, ticket: Ticket) -> Gate:
        gate = self.by_model.get(name)
        if gate is None or not gate.serves(ticket):
            raise self.unavailable(name)
        return gate

    def unavailable(self, name: str) -> Unavailable:
        reasons = [why for (_, model), why in self._sick.items() if model == name]
        why = reasons[0] if reasons else "on no replica that is up"
        return Unavailable(f'model "{name}" is {why}; retry later')

    async def admit(self, call: Call, model: Model, ticket: Ticket) -> tuple[Gate, Permit]:
        if model.mixes_requests and model.name not in self._unheld and not ticket.probe:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_HOLD):
                    while model.name not in self._unheld:
                        await self._health_changed.wait()
        gate = self.serving(model.name, ticket)
        return gate, gate.try_enter(ticket) or await self._wait(call, gate, ticket)

    async def _wait(self, call: Call, gate: Gate, ticket: Ticket) -> Permit:
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[Permit] = loop.create_future()
        gate.wait(ticket, outcome)
        if gate.capped and gate not in self._polled:
            self._polled.add(gate)
            loop.call_later(_CAP_POLL, self._poll, gate)
        timer = None
        if gate.max_wait < math.inf and not ticket.committed:
            timer = loop.call_later(gate.max_wait, gate.waited_too_long, ticket)
        try:
            return await outcome
        except asyncio.CancelledError:
            gate.leave(ticket, hung_up=isinstance(call.interruption, HungUp))
            if not outcome.cancelled() and not outcome.exception():
                gate.release(outcome.result())  # granted in the same instant
            raise
        finally:
            if timer:
                timer.cancel()

    def _poll(self, gate: Gate) -> None:
        gate.dispatch()
        if gate.queue:
            asyncio.get_running_loop().call_later(_CAP_POLL, self._poll, gate)
        else:
            self._polled.discard(gate)
