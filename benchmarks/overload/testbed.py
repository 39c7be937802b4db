"""One Triton with models of a known speed, and the proxies that are compared in front of it."""

import contextlib
import json
import math
from dataclasses import dataclass

import uvloop

from benchmarks.overload.generator import MARK, Load, post
from benchmarks.overload.score import WARM_UP, Score
from benchmarks.servers import add_model, haproxy
from tests.support.servers import Gateway, Triton

GATEWAY, TRITON, HAPROXY = "gateway", "Triton's port", "HAProxy, tuned"
DEADLINE = 0.5
_LINGER = 0.1  # a caller that stated a deadline waits this much longer, to receive the 504


@dataclass(frozen=True)
class Model:
    name: str
    pace: float  # seconds for a batch
    batch: int = 1
    instances: int = 1
    code: str = "paced"  # a file in benchmarks/models/

    @property
    def config(self):
        config = f"max_batch_size: {self.batch}" + " dynamic_batching {}" * (self.batch > 1)
        config += " instance_group { kind: KIND_CPU }" * (self.instances - 1)
        return config + " model_transaction_policy { decoupled: true }" * (self.code == "streaming")


SERIAL, BATCHING, INSTANT = Model("serial", 0.02), Model("batching", 0.04, 16), Model("instant", 0)


def json_body(count=1):
    data = [MARK, *(1 / index for index in range(1, count))]
    tensor = {"name": "X", "datatype": "FP32", "shape": [1, count], "data": data}
    return json.dumps({"inputs": [tensor]}).encode()


def callers(port, model, deadline=DEADLINE, named=True, count=1):
    headers = {"X-Timeout-Ms": round(deadline * 1000)} if named else {}
    timeout = deadline + _LINGER if named else deadline
    return Load(port, post(model.name, json_body(count), headers), timeout)


def patient_callers(port, model, count=1):
    return callers(port, model, deadline=60, named=False, count=count)


class Testbed:
    def __init__(self, folder, seconds, seed, models=(SERIAL, BATCHING, INSTANT)):
        self.folder, self.seconds, self.seed = folder, seconds, seed
        self.triton = Triton(folder / "triton", {})
        self._capacities = {}
        for model in models:
            add_model(self.triton, model.name, model.code, [-1], [1], model.config)
            self.set_pace(model, model.pace)

    @contextlib.contextmanager
    def another(self, name, *models, seconds=None):
        """A Triton of its own, for a load that needs other models or several replicas."""
        testbed = Testbed(self.folder / name, seconds or self.seconds, self.seed, models)
        with testbed.triton:
            yield testbed

    def set_pace(self, model, seconds):
        draft = self.folder / "pace"
        draft.write_text(str(seconds))
        draft.replace(self.triton.repository / model.name / "pace")

    def drain(self, model):
        """Empties Triton's queue, which still holds the requests that callers abandoned.

        It removes the model's delay, then waits for one more request queued behind them.
        """
        self.set_pace(model, 0)
        path = f"/v2/models/{model.name}/infer"
        self.triton.request("POST", path, content=json_body()).raise_for_status()
        self.set_pace(model, model.pace)

    def capacity(self, model, slower=1):
        """The model's answers per second, measured in a closed loop on Triton's own port."""
        if (model, slower) not in self._capacities:
            self.set_pace(model, model.pace * slower)
            load = patient_callers(self.triton.http_port, model)
            uvloop.run(load.closed_loop(4 * model.batch, WARM_UP + 3))
            self._capacities[model, slower] = Score([load], WARM_UP + 3).rate
            self.drain(model)
        return self._capacities[model, slower]

    @contextlib.contextmanager
    def gateway(self, model, name="gateway", workers=1):
        """Starts a new gateway for each load, so that no estimate carries over from the last."""
        with Gateway(self.folder / name, self.triton, workers=workers) as gateway:
            gateway.wait_until(lambda: gateway.metric("workers") == workers)
            yield gateway
        self.drain(model)

    @contextlib.contextmanager
    def port(self, side, model, workers=1, deadline=DEADLINE):
        if side == GATEWAY:
            with self.gateway(model, workers=workers) as gateway:
                yield gateway.port
        elif side == HAPROXY:
            # HAProxy lets two batches into Triton. Its queue timeout is the deadline, less the time
            # for those two batches and one more.
            queue_ms = math.floor((deadline - 3 * model.pace) * 1000) - 30
            tuning = {"maxconn": 2 * model.batch * model.instances, "queue_ms": queue_ms}
            with haproxy(self.folder / "haproxy", self.triton, **tuning) as peer:
                yield peer.port
        else:
            yield self.triton.http_port
        self.drain(model)

    def offer(self, side, model, times, deadline=DEADLINE, named=True, workers=1):
        """Offers Poisson arrivals at `times` the model's capacity, and scores the result."""
        rate = times * self.capacity(model)
        with self.port(side, model, workers, deadline) as port:
            load = callers(port, model, deadline, named)
            uvloop.run(load.poisson(rate, self.seconds, self.seed))
        return Score([load], self.seconds, deadline)

    def saturate(self, side, model, clients):
        with self.port(side, model) as port:
            load = uvloop.run(patient_callers(port, model).closed_loop(clients, self.seconds))
        return Score([load], self.seconds)
