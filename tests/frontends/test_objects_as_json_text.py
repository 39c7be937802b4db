"""Where a model takes a string of JSON, the caller may write the object itself."""

import json
from decimal import Decimal

import pytest

from tests.support.client import assert_error

ROUTES = {
    "/infer": '{"model": "batch", "inputs": {"TEXT": %s}}',
    "/v2/models/batch/infer": (
        '{"inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [1, 1], "data": [%s]}]}'
    ),
    "/v2/models/batch/generate": '{"TEXT": %s}',
    "/v2/models/batch/generate_stream": '{"parameters": {"TEXT": %s}}',
}
OBJECTS = {
    "empty": "{}",
    "sampling": '{"min_p": 0.1, "n": 1, "top_p": 1.0, "stop": ["\\n", "é\\ud800"], "a": null}',
    "digits": '{"a": [0.12345678901234567890123, 1e0, 1e400, 123456789012345678901234567890]}',
    "not only b64": '{"b64": "/w==", "nested": {"b64": "/w==", "on": true}}',
    "long array": json.dumps({"ids": list(range(2000)), "after": [[0.5] * 500] * 2}),
}


def parse(text):
    """Tells 1 from 1.0, and keeps every digit."""
    return json.loads(text, parse_float=lambda digits: ("float", Decimal(digits)))


@pytest.mark.parametrize("name", OBJECTS)
@pytest.mark.parametrize("path", ROUTES)
def test_the_model_gets_the_same_object_as_text(gateway, path, name):
    reply = gateway.http.post(path, content=ROUTES[path] % OBJECTS[name])
    assert reply.status_code == 200, reply.text
    body = json.loads(reply.text.removeprefix("data: "))
    if "generate" in path:
        text = body["TEXT"]
    else:
        (text,) = body["outputs"]["TEXT"] if path == "/infer" else body["outputs"][0]["data"]
    assert parse(text) == parse(OBJECTS[name])


@pytest.mark.parametrize(
    ("model", "inputs", "phrase"),
    [
        ("batch", '{"TEXT": {"b64": 5}}', '"b64" must be a string'),
        ("batch", '{"TEXT": {"a": [%s,]}}' % ("1," * 1000), "not valid JSON"),
        ("batch", '{"TEXT":' * 700 + "1" + "}" * 700, "nested too deeply"),
        ("batch", '{"VECTOR": [{"a": 1}]}', "an object is not a number"),
        ("file", '{"FILE": {"a": 1}}', "takes bytes, not this object"),
    ],
    ids=lambda value: value[:20],
)
def test_an_object_that_cannot_be_passed_is_refused(gateway, model, inputs, phrase):
    reply = gateway.http.post(f"/infer?model={model}", content=f'{{"inputs": {inputs}}}')
    assert_error(reply, 400, "invalid_request", phrase)
