"""The kinds of request. Each is built from random data, and comes with a check for its answer."""

import gzip
import io
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from benchmarks.soak.client import Answer
from tests.frontends.openai.setting import MODELS as TEXT_MODELS
from tests.merging.calls import SOURCES
from tests.rollouts.rig import CANDIDATE
from tests.support import repository
from tests.support.client import binary_outputs, binary_request, events, fp32_request
from tests.tenants.teams import as_tenant

MODELS = {
    "capped": repository.puppet(),
    "batched": repository.puppet("max_batch_size: 8 dynamic_batching {}"),
    "file": repository.ModelSource("echo", repository.both("FILE", "UINT8", [-1])),
    "text": repository.ModelSource("echo", repository.both("TEXT", "BYTES", [-1])),
    "signs": repository.SIGNS,
    "counter": repository.counter(),
    "merged": SOURCES["batching"],
    "long": repository.puppet(instances=4),
    "green": repository.ModelSource("echo", repository.both("TEXT", "BYTES", [-1])),
    "rolling": CANDIDATE,
    **{name: TEXT_MODELS[name] for name in ("embed", "pairs", "vllm")},
}
ON_DEMAND = {f"cold{number}": repository.puppet() for number in range(4)}
ALIAS, TARGETS = "rolled", ("text", "green")
PUPPETS = ("capped", "batched")


@dataclass
class Case:
    path: str
    body: bytes
    is_right: Callable[[Answer], bool] | None = None  # None where it must not succeed
    headers: dict = field(default_factory=dict)
    refusal: str | None = None  # the error code that the request must get
    hang_up_after: float | None = None
    responses: int = 0  # how many a decoupled model will send
    withhold: int = 0
    unlisted: bool = False  # only the coordinator can tell that the repository lacks its model


def _floats(rng, most):
    count = int(np.exp(rng.uniform(0, np.log(most))))
    return rng.standard_normal(count, np.float32)


def _same(found, x):
    return np.array_equal(np.array(found, x.dtype), x)


def _outputs(answer):
    return json.loads(answer.body)["outputs"]


def _infer(model, inputs, **fields):
    return json.dumps({"model": model, "inputs": inputs, **fields}).encode()


def _binary(model, request, expected):
    """`expected` is {output: (shape, bytes)}."""

    def is_right(answer):
        found = binary_outputs(answer.headers, bytes(answer.body))
        return all(found[name][1:] == wanted for name, wanted in expected.items())

    return Case(f"/v2/models/{model}/infer", request["content"], is_right, request["headers"])


def json_lists(rng):
    x, pause = _floats(rng, 30_000), int(rng.choice([0, 0, 5, 30]))
    body = _infer(str(rng.choice(PUPPETS)), {"X": x.tolist()}, parameters={"sleep_ms": pause})
    case = Case("/infer", body, lambda answer: _same(_outputs(answer)["Y"], x))
    if rng.random() < 0.2:
        case.body, case.headers = gzip.compress(body, 1), {"Content-Encoding": "gzip"}
    return case


def long_inference(rng):
    """It outlasts the time after which a silent model counts as hung."""
    x, pause = _floats(rng, 100), int(rng.integers(11_000, 18_000))
    body = _infer("long", {"X": x.tolist()}, parameters={"sleep_ms": pause})
    return Case("/infer", body, lambda answer: _same(_outputs(answer)["Y"], x))


def on_demand(rng):
    """There is room for half of these models."""
    x, model = _floats(rng, 100), str(rng.choice(list(ON_DEMAND)))
    body = _infer(model, {"X": x.tolist()})
    return Case("/infer", body, lambda answer: _same(_outputs(answer)["Y"], x))


def through_alias(rng):
    texts = [rng.bytes(8).hex()]
    headers = {"X-Routing-Key": rng.integers(100)} if rng.random() < 0.5 else {}
    body = _infer(ALIAS, {"TEXT": texts})
    return Case("/infer", body, lambda answer: _outputs(answer)["TEXT"] == texts, headers)


def through_rollout(rng, name=None):
    """Version 2 adds a millionth. Version 3 adds 1 as well, and only ever runs as a shadow."""
    name, x = name or str(rng.choice(["good", "bad", "endless"])), rng.random((1, 8), np.float32)
    expected = {"1": x, "2": x + np.float32(1e-6)} if name == "good" else {"1": x}

    def is_right(answer):
        reply = json.loads(answer.body)
        return _same(reply["outputs"]["Y"], expected[reply["version"]])

    return Case("/infer", _infer(name, {"X": x.tolist()}), is_right)


def long_batch(rng):
    """Often more rows than the model takes at once, which the gateway splits and joins."""
    x = rng.standard_normal((rng.integers(2, 30), 50), np.float32)
    body = _infer("batched", {"X": x.tolist()})
    return Case("/infer", body, lambda answer: _same(_outputs(answer)["Y"], x))


def merged_rows(rng):
    """Small requests that often wait together. One in fifty makes its whole call fail."""
    ids = rng.integers(0, 2**31, (rng.integers(1, 4), 1), np.int32)
    texts = [[rng.bytes(rng.integers(0, 9)).hex()] for _ in ids]
    if bad := rng.random() < 0.02:
        ids[-1] = -1
    body = _infer("merged", {"ID": ids.tolist(), "BYTES": texts}, parameters={"sleep_ms": 20})

    def is_right(answer):
        return _same(_outputs(answer)["ID"], ids) and _outputs(answer)["BYTES"] == texts

    return (
        Case("/infer", body, refusal="invalid_request") if bad else Case("/infer", body, is_right)
    )


def json_v2(rng):
    x = _floats(rng, 30_000)
    tensor = {"name": "X", "datatype": "FP32", "shape": [1, x.size], "data": x.tolist()}
    body = json.dumps({"inputs": [tensor], "outputs": [{"name": "Y"}]}).encode()
    return Case("/v2/models/batched/infer", body, lambda a: _same(_outputs(a)[0]["data"], x))


def binary(rng):
    x = rng.standard_normal(rng.integers(1, 500_000), np.float32)
    model, x = ("capped", x) if rng.random() < 0.5 else ("batched", x[None])
    request = fp32_request(x, parameters={"sleep_ms": int(rng.choice([0, 0, 20]))})
    return _binary(model, request, {"Y": (x.shape, x.tobytes())})


def uneven_outputs(rng):
    x = _floats(rng, 500_000) + np.float32(rng.uniform(-2, 2))
    parts = {"ABOVE": x[x > 0], "REST": x[x <= 0]}
    return _binary("signs", fp32_request(x), {n: (p.shape, p.tobytes()) for n, p in parts.items()})


def binary_strings(rng):
    cells = [rng.bytes(rng.integers(0, 60_000)) for _ in range(rng.integers(1, 9))]
    data, shape = b"".join(len(c).to_bytes(4, "little") + c for c in cells), (len(cells),)
    request = binary_request({"TEXT": ("BYTES", shape, data)})
    return _binary("text", request, {"TEXT": (shape, data)})


def whole_file(rng):
    x = rng.integers(0, 256, rng.integers(1, 200_000), np.uint8)
    body, headers = x.tobytes(), {"Content-Type": "image/jpeg"}
    return Case("/infer?model=file", body, lambda a: _same(_outputs(a)["FILE"], x), headers)


def form_file(rng):
    x, boundary, form = _floats(rng, 60_000), rng.bytes(12).hex(), io.BytesIO()
    part = 'Content-Disposition: form-data; name="X"; filename="x.npy"'
    form.write(f"--{boundary}\r\n{part}\r\n\r\n".encode())
    np.save(form, x)
    form.write(f"\r\n--{boundary}--\r\n".encode())
    body, headers = form.getvalue(), {"Content-Type": f"multipart/form-data; boundary={boundary}"}
    return Case("/infer?model=capped", body, lambda a: _same(_outputs(a)["Y"], x), headers)


def stream_events(answer):
    """The complete events received so far. OpenAI's end and error get the names that ours have."""
    text = answer.body.rpartition(b"\n\n")[0].decode()
    text = text.replace("data: [DONE]", "event: done\ndata: {}")
    return [
        ("error" if "error" in data else name, data) for name, data in events(text.splitlines())
    ]


def stream(rng, pause_ms=5):
    tag, count, as_events = rng.bytes(8).hex(), int(rng.integers(1, 20)), rng.random() < 0.7
    expected = [{"N": [index], "TAG": [tag]} for index in range(count)]

    def is_right(answer):
        if not as_events:
            return [r["outputs"] for r in json.loads(answer.body)["responses"]] == expected
        seen = stream_events(answer)
        found = [data["outputs"] for name, data in seen if name is None]
        if not answer.complete or seen[-1][0] == "error":
            return found == expected[: len(found)]
        return found == expected and seen[-1] == ("done", {"responses": count})

    body = _infer("counter", {}, parameters={"tag": tag, "count": count, "pause_ms": pause_ms})
    headers = {"Accept": "text/event-stream"} if as_events else {}
    return Case("/infer", body, is_right, headers, responses=count)


def slow_stream(rng):
    """After a hang-up the gateway reads on briefly. Most of these last longer, forcing a cancel."""
    return stream(rng, pause_ms=100)


def hang_up(rng):
    case = rng.choice([json_lists, binary, stream, slow_stream])(rng)
    case.hang_up_after = rng.uniform(0, 0.03)
    if rng.random() < 0.3:
        case.withhold = int(rng.integers(1, len(case.body)))
    return case


def bad_request(rng):
    whole = fp32_request(_floats(rng, 100_000))
    cases = [
        Case("/infer", json_lists(rng).body[:-9]),
        Case("/infer", b"\0" + rng.bytes(200)),
        Case("/infer", _infer("batched", {"X": [[1, 2], [3]]})),
        Case("/infer", _infer("capped", {"X": [[1], [2]]})),
        Case("/infer", _infer("capped", {"X": [1e39]})),
        Case("/infer", _infer("capped", {"Z": [1]})),
        Case("/infer", _infer("file", {"FILE": [1, 300]})),
        Case("/infer", _infer("capped", {"X": [1]}, parameters={"status": "INVALID_ARG"})),
        Case("/v2/models/capped/infer", whole["content"][:-1], headers=whole["headers"]),
        Case("/infer", _infer("absent", {"X": [1]}), refusal="not_found", unlisted=True),
        Case("/infer", _infer("capped", {"X": [1]}), None, as_tenant("guest"), "not_found"),
        Case("/infer", _infer("capped", {"X": [1]}), None, as_tenant("nobody"), "unauthorized"),
        Case("/infer", _infer("capped", {"X": [1]}, parameters={"fail": 1}), refusal="model_error"),
    ]
    case = rng.choice(cases)
    case.refusal = case.refusal or "invalid_request"
    return case


KINDS = [
    json_lists,
    long_batch,
    *[merged_rows] * 6,  # often enough that they meet in one worker
    through_alias,
    *[through_rollout] * 2,
    json_v2,
    binary,
    uneven_outputs,
    binary_strings,
    whole_file,
    form_file,
    stream,
    hang_up,
    bad_request,
]
