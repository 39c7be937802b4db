"""Finds the use that is not this gateway's own: calls from models, other clients and gateways.

Triton's statistics count every request to a model. What they count beyond the calls of this gateway
and its peers, probes included, was someone else's.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from time import monotonic, time
from typing import TYPE_CHECKING

from gateway.loading.peers import Calls
from gateway.loading.use import Uses
from gateway.runtime.shared_numbers import Numbers
from gateway.triton.catalog import Counters
from gateway.triton.replica import Replica

if TYPE_CHECKING:  # the coordinator makes no calls, and need not import their code
    from gateway.routing.call import Call

_COUNTED_WITHIN = 0.25  # Triton counts a request just after it has answered
_ROWS = 16  # more workers share rows, where a lost count only looks like another client's call


class OwnCalls:
    """This gateway's calls to one model on one replica. Each worker counts in its own row."""

    def __init__(self, numbers: Numbers, address: str, name: str) -> None:
        self._block = numbers.block(2 * _ROWS, "calls", address, name)
        self._row = numbers.row % _ROWS
        self._accounted = 0.0  # those that Triton has counted, or never will
        self._ended, self._ended_by = 0.0, 0.0  # how many had ended by that time
        self._of_peers = 0.0

    def begin(self) -> None:
        self._block[self._row] += 1

    def end(self) -> None:
        self._block[_ROWS + self._row] += 1

    def totals(self) -> Calls:
        return sum(self._block[:_ROWS]), sum(self._block[_ROWS:])

    def explain(self, counted: int, read_at: float, of_peers: Calls = (0, 0)) -> bool:
        """Whether they can be all that Triton has counted since its last reading."""
        # A peer's calls leave the sum when it stops, or loses the replica.
        left, self._of_peers = max(self._of_peers - of_peers[0], 0), of_peers[0]
        self._accounted, self._ended = self._accounted - left, self._ended - left
        sent, ended = map(sum, zip(self.totals(), of_peers, strict=True))
        explained = self._accounted + counted <= sent
        self._accounted = min(self._accounted + counted, sent)
        if read_at > self._ended_by + _COUNTED_WITHIN:
            # A call that Triton refused is never counted, and must not hide another client's.
            self._accounted = max(self._accounted, self._ended)
            self._ended, self._ended_by = min(ended, sent), monotonic()
        return explained


@dataclass(slots=True)
class Reading:
    at: float = 0.0
    counters: Mapping[str, Counters] = field(default_factory=dict)  # by model key
    own: dict[str, OwnCalls] = field(default_factory=dict)  # by name
    later: deque[tuple[float, Mapping[str, Counters]]] = field(default_factory=deque)


class Activity:
    """Workers note their calls, and the coordinator reads Triton's counters."""

    def __init__(self, numbers: Numbers, uses: Uses) -> None:
        self._numbers = numbers
        self._uses = uses
        self._last: dict[Replica, Reading] = {}

    def keep_only(self, replicas: Collection[Replica]) -> None:
        self._last = {each: self._last[each] for each in replicas if each in self._last}

    def note_call(self, call: "Call") -> None:
        """A call to an ensemble is one to each of its steps."""
        names = call.model.names
        calls = [self._own(call.replica, name) for name in names]
        for each in calls:
            each.begin()

        def ended(_: object) -> None:
            for each in calls:
                each.end()

        call.task.add_done_callback(ended)
        for step in () if call.probe else names[1:]:
            self._uses[step].touch()

    def own_calls(self, replica: Replica) -> dict[str, Calls]:
        return {name: self._own(replica, name).totals() for name in replica.catalog.models}

    def add(self, replica: Replica, counters: Mapping[str, Counters], at: float) -> None:
        """`at` is when Triton was asked for them."""
        last = self._last.setdefault(replica, Reading())
        if at > (last.later[-1][0] if last.later else last.at):
            last.later.append((at, counters))

    def explain(self, until: float, of_peers: Callable[[str], Mapping[str, Calls]]) -> None:
        """Looks for others' use in the counters that were read until then."""
        for replica, last in self._last.items():
            while last.later and last.later[0][0] <= until:
                self._explain(replica, *last.later.popleft(), of_peers(replica.address))

    def _explain(
        self,
        replica: Replica,
        at: float,
        counters: Mapping[str, Counters],
        of_peers: Mapping[str, Calls],
    ) -> None:
        last = self._last[replica]
        counted, latest = Counter[str](), Counter[str]()
        for key, now in counters.items():
            name, before = key.rpartition("/")[0], last.counters.get(key, Counters()).finished
            counted[name] += now.finished - before if now.finished >= before else now.finished
            latest[name] = max(latest[name], now.last_inference_ms)
        for name, count in counted.items():
            if not self._own(replica, name).explain(count, at, of_peers.get(name, (0, 0))):
                # Triton's clock may be wrong, but the use was between the two readings.
                age = max(time() - latest[name] / 1000, 0.0)
                self._uses[name].saw_others(max(monotonic() - age, last.at))
        last.at, last.counters = at, counters

    def _own(self, replica: Replica, name: str) -> OwnCalls:
        own = self._last.setdefault(replica, Reading()).own
        if name not in own:
            own[name] = OwnCalls(self._numbers, replica.address, name)
        return own[name]
