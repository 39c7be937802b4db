"""Random valid requests to models with random signatures get the same answer on both ports."""

import gzip
import json
import math
import os
import random
import zlib
from dataclasses import dataclass

import numpy as np
import pytest

from gateway.tensors.tensor import DTYPES, pack_elements
from tests.newer_triton.front_ends import NEWER_FRONT_ENDS
from tests.support.ports import Ports
from tests.support.repository import DATATYPES, ModelSource, ensemble, tensor
from tests.support.servers import FEW_THREADS, Gateway, Triton

pytestmark = pytest.mark.slow

# Set SIGNATURE_SEED to draw other signatures.
SEED = int(os.environ.get("SIGNATURE_SEED", "0"))
REQUESTS = 20  # for each model
NOT_IN_JSON = ("FP16", "BF16")  # on Triton's port


@dataclass
class Spec:
    name: str
    datatype: str
    dims: list[int]
    optional: bool
    reshape: bool


@dataclass
class Signature:
    max_batch: int
    dynamic: bool
    specs: list[Spec]

    @classmethod
    def draw(cls, rng):
        specs = [
            Spec(
                name=rng.choice(["x", "INPUT__", "a/b:", "é "]) + str(index),
                datatype=datatype,
                dims=rng.choices([-1, -1, 1, 2, 3], k=rng.randint(1, 3)),
                optional=index > 0 and rng.random() < 0.4,
                reshape=rng.random() < 0.3,
            )
            for index, datatype in enumerate(rng.sample(DATATYPES, rng.randint(1, 5)))
        ]
        return cls(rng.choice([0, 1, 4]), rng.random() < 0.5, specs)

    def model(self):
        config = f"max_batch_size: {self.max_batch}\n"
        config += "dynamic_batching {}\n" if self.max_batch and self.dynamic else ""
        for spec in self.specs:
            more = f"reshape {{ shape: {[1, *spec.dims]} }}" if spec.reshape else ""
            config += tensor("output", spec.name, spec.datatype, spec.dims, more)
            more += " optional: true" if spec.optional else ""
            config += tensor("input", spec.name, spec.datatype, spec.dims, more)
        return ModelSource("echo", config)

    def required(self):
        return Signature(self.max_batch, False, [spec for spec in self.specs if not spec.optional])

    def ensemble_over(self, model):
        config = f"max_batch_size: {self.max_batch}\n"
        for spec in self.specs:
            config += tensor("input", spec.name, spec.datatype, spec.dims)
            config += tensor("output", f"{spec.name}!", spec.datatype, spec.dims)
        names = [spec.name for spec in self.specs]
        return ensemble(config, (model, {n: n for n in names}, {n: f"{n}!" for n in names}))


SIGNATURES = {f"model_{n}": Signature.draw(random.Random(f"{SEED} {n}")) for n in range(8)}
ENSEMBLES = {f"over_{name}": signature.required() for name, signature in SIGNATURES.items()}


def draw_values(rng, datatype, count):
    """As a list, and as bytes."""
    if datatype == "BYTES":
        values = rng.choices(["", "a", "café", '"\\\n', "1", "😀"], k=count)
        return values, pack_elements(value.encode() for value in values)
    if datatype == "BOOL":
        values = rng.choices([False, True], k=count)
    elif "INT" in datatype:
        limits = np.iinfo(DTYPES[datatype])
        values = rng.choices([limits.min, limits.max, 0, rng.randint(0, limits.max)], k=count)
    else:  # short decimals, since Triton's parser may miss a long one by its last bit
        values = [rng.choice([0, -3, 0.1, rng.randint(-999, 999) / 8]) for _ in range(count)]
    return values, np.array(values, DTYPES[datatype]).tobytes()


def draw_request(rng, signature, suffix):
    """httpx's arguments. `suffix` makes an input's name that of its output."""
    batch = [rng.randint(1, signature.max_batch)] if signature.max_batch else []
    specs = [spec for spec in signature.specs if not spec.optional or rng.random() < 0.6]
    rng.shuffle(specs)
    inputs, outputs, binary, all_binary = [], [], b"", rng.random() < 0.3
    for spec in specs:
        shape = batch + [rng.choice([0, 1, 1, 2, 2, 5]) if n < 0 else n for n in spec.dims]
        values, data = draw_values(rng, spec.datatype, math.prod(shape))
        inputs.append({"name": spec.name, "datatype": spec.datatype, "shape": shape})
        only_binary = spec.datatype in NOT_IN_JSON
        if only_binary or rng.random() < 0.4:
            inputs[-1]["parameters"] = {"binary_data_size": len(data)}
            binary += data
        else:
            nested = np.array(values, object).reshape(shape).tolist()
            inputs[-1]["data"] = rng.choice([values, nested])
        parameters = {"binary_data": only_binary or rng.random() < 0.5}
        # Triton's HTTP port crashes if it is to rank an empty output.
        if rng.random() < 0.2 and values and spec.datatype not in ("BYTES", "BOOL", *NOT_IN_JSON):
            parameters["classification"] = rng.randint(1, 3)
        outputs.append({"name": spec.name + suffix, "parameters": parameters})
        all_binary |= only_binary

    body = {"inputs": inputs, "parameters": {"binary_data_output": all_binary}}
    if rng.random() < 0.6:
        body["outputs"] = rng.sample(outputs, rng.randint(0, len(outputs)))
    if rng.random() < 0.5:
        body["id"] = rng.choice(["", "7", "é"])
    header = json.dumps(
        body, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1])
    ).encode()
    headers = {"Accept-Encoding": rng.choice(["identity", "gzip", "deflate"])}
    if binary or rng.random() < 0.3:
        headers["Inference-Header-Content-Length"] = str(len(header))
    coding = headers["Content-Encoding"] = rng.choice(["identity", "gzip", "deflate"])
    compress = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress}[coding]
    return {"content": compress(header + binary), "headers": headers}


@pytest.fixture(scope="module")
def own_triton(tmp_path_factory):
    models = {name: signature.model() for name, signature in SIGNATURES.items()}
    models |= {n: s.ensemble_over(n.removeprefix("over_")) for n, s in ENSEMBLES.items()}
    with Triton(tmp_path_factory.mktemp("triton"), models, FEW_THREADS) as server:
        yield server


@pytest.fixture(
    scope="module", params=["inline", "refused" if NEWER_FRONT_ENDS else "shared_memory"]
)
def ports(request, own_triton, tmp_path_factory):
    mode = {"inline": "off", "shared_memory": "required", "refused": "auto"}[request.param]
    shm = {"mode": mode, "min_bytes": 1}
    with Gateway(tmp_path_factory.mktemp("gateway"), own_triton, shm=shm) as gateway:
        yield Ports(gateway, own_triton)
        assert bool(gateway.metric("shm_requests_total")) == (mode == "required")
        assert bool(gateway.metric("shm_fallbacks_total")) == (mode == "auto")


@pytest.mark.parametrize("model", SIGNATURES | ENSEMBLES)
def test_both_ports_agree(ports, model):
    ports.same_json("GET", f"/v2/models/{model}")
    rng = random.Random(f"{SEED} {model}")
    signature, suffix = (SIGNATURES[model], "") if model in SIGNATURES else (ENSEMBLES[model], "!")
    for _ in range(REQUESTS):
        ports.same_reply(model, **draw_request(rng, signature, suffix))
