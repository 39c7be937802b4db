"""Models for the tests of merging, and a way to make requests wait together."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

from tests.support.repository import ModelSource, both, tensor
from tests.support.servers import wait_for

KINDS = ["BOOL", "UINT8", "INT64", "FP16", "FP64", "BYTES"]
_TENSORS = both("ID", "INT32", [1]) + tensor("output", "ROWS", "INT32", [1])
_TENSORS += "".join(both(kind, kind, [-1], "optional: true") for kind in KINDS)
SOURCES = {
    "looping": ModelSource("rows", f"{_TENSORS} max_batch_size: 16"),
    "batching": ModelSource("rows", f"{_TENSORS} max_batch_size: 16 dynamic_batching {{}}"),
    "on_auto": ModelSource("rows", f"{_TENSORS} max_batch_size: 16 dynamic_batching {{}}"),
}


def settings_for(names, **more):
    merged = {"merge": True, "probe": "off", "hung_after_ms": 600_000, **more}
    return {name: merged | {"merge": "auto"} if name == "on_auto" else merged for name in names}


class Held:
    """Requests that are sent while the model is busy with one like them."""

    def __init__(self, gateway, model, pool):
        self._gateway, self._model, self._pool = gateway, model, pool
        self.count = 0

    def send(self, ids, inputs=None, **fields):
        """Returns a future, once the gateway holds the request."""
        inputs = {"ID": ids, **(inputs or {})}
        future = self._pool.submit(self._gateway.infer, self._model, inputs, **fields)
        self.wait_for(self.count + 1)
        return future

    def wait_for(self, count):
        # Quicker than `metric`, which matters because requests are held for a second only.
        gauge = rf'^gateway_(?:queued|inflight)_requests{{[^}}]*model="{self._model}"[^}}]*}} (.+)'

        def held():
            return sum(map(float, re.findall(gauge, self._gateway.scrape(), re.M)))

        wait_for(lambda: held() == count, every=0.002)
        self.count = count


@contextlib.contextmanager
def holding(gateway, triton, model):
    control = triton.control(model)
    assert gateway.infer(model, {"ID": 0}).status_code == 200  # now the reply's size is known
    with ThreadPoolExecutor(64) as pool:
        control.set("hang")
        try:
            held = Held(gateway, model, pool)
            held.wait_for(0)
            held.send(0)
            yield held
        finally:
            control.clear("hang")


def calls_with(triton, model, row_id):
    """The IDs of each request that reached the model with this one."""
    return [ids for ids in map(json.loads, triton.control(model).lines()) if row_id in ids]


def outputs(future):
    response = future.result()
    assert response.status_code == 200, response.text
    return response.json()["outputs"]
