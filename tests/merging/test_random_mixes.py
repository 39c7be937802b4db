"""Under any mix of callers, a merged model answers each request as if it had come alone."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.errors import SHARED_BATCH
from tests.merging.calls import KINDS, SOURCES, settings_for
from tests.support.client import open_request
from tests.support.servers import Gateway, wait_for

pytestmark = pytest.mark.slow

VALUES = {
    "BOOL": lambda rng: rng.random() < 0.5,
    "UINT8": lambda rng: rng.randrange(256),
    "INT64": lambda rng: rng.getrandbits(63),
    "FP16": lambda rng: rng.randrange(1000) / 4,
    "FP64": lambda rng: rng.random(),
    "BYTES": lambda rng: "é" * rng.randrange(3) + str(rng.random())[: rng.randrange(9)],
}


@pytest.fixture(scope="module")
def unmerged(triton, tmp_path_factory):
    settings = settings_for(SOURCES, merge=False)
    with Gateway(tmp_path_factory.mktemp("unmerged"), triton, models=settings) as server:
        yield server


def random_body(rng, layouts):
    rows, layout = rng.choice([1, 1, 1, 2, 5, 16]), rng.choice(layouts)
    ids = [rng.randrange(10**6) for _ in range(rows)]
    if rng.random() < 0.06:
        ids[rng.randrange(rows)] = rng.choice([-1, -2])
    inputs = [("ID", ids)]
    inputs += [(k, [[VALUES[k](rng) for _ in range(n)] for _ in range(rows)]) for k, n in layout]
    rng.shuffle(inputs)
    return {"inputs": dict(inputs), "outputs": ["ID", *dict(layout)], "id": str(rng.random())}


def answer(response):
    body = response.json()
    return response.status_code, {key: body[key] for key in body.keys() - {"request_id"}}


def ran_out_of_time(response):
    """A batch's error is withheld if there is no time to run alone, or to learn whose it is."""
    return response.status_code in (429, 504) or SHARED_BATCH in response.text


@pytest.mark.parametrize("model", ["looping", "batching"])
@pytest.mark.parametrize("seed", range(3))
def test_every_answer_is_that_of_the_request_alone(gateway, unmerged, model, seed):
    rng = random.Random(seed)
    layouts = [[(k, rng.randrange(3)) for k in rng.sample(KINDS, 2)] for _ in range(2)]
    layouts.append([("BYTES", 2)])
    bodies = [random_body(rng, layouts) for _ in range(150)]
    fates = rng.choices(["waits", "hurries", "hangs up"], [8, 1, 1], k=len(bodies))

    def call(body, fate, timeout_ms):
        if fate == "hangs up":
            with open_request(gateway.port, {"model": model, **body}) as connection:
                connection.settimeout(timeout_ms / 1000)
                with contextlib.suppress(TimeoutError):
                    connection.recv(1)
            return None
        return gateway.infer(model, **body, timeout_ms=timeout_ms if fate == "hurries" else 60_000)

    def merged():
        sizes = [gateway.metric(f"merged_call_requests_{part}") for part in ("sum", "count")]
        return sizes[0] - sizes[1]

    def alone(body):
        """The first error after the others' batches is withheld, as it may have shared one."""
        found = answer(unmerged.infer(model, **body))
        return SHARED_BATCH not in found[1].get("error", "") and found

    before = merged()
    with ThreadPoolExecutor(32) as pool:
        responses = list(pool.map(call, bodies, fates, [rng.randint(1, 30) for _ in bodies]))
    wait_for(lambda: gateway.metric("inflight_requests") == gateway.metric("queued_bytes") == 0)
    assert merged() > before
    for body, fate, response in zip(bodies, fates, responses, strict=True):
        if fate == "waits" or (fate == "hurries" and not ran_out_of_time(response)):
            assert answer(response) == wait_for(lambda body=body: alone(body))
    assert "Traceback" not in gateway.log().replace("\\nTraceback", "")
