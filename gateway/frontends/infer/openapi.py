"""POST /infer in the OpenAPI document."""

from gateway.frontends.http import openapi as api
from gateway.frontends.http.openapi import MILLIS, PARAMETERS, TEXT, VALUE

SCHEMAS = {
    "InferRequest": api.object_of(
        [],
        model={**TEXT, "description": "Required, here or in the query."},
        inputs=api.map_of(VALUE),
        version={"type": ["string", "integer"]},
        outputs=api.list_of(TEXT),
        parameters=PARAMETERS,
        timeout_ms=MILLIS,
        id=TEXT,
    ),
    "InferReply": api.object_of(
        ["id", "model", "version", "outputs"],
        False,
        id=TEXT,
        model=TEXT,
        version=TEXT,
        outputs=api.map_of(VALUE),
        parameters=PARAMETERS,
    ),
}

_EXAMPLES = {
    "sentences": {"model": "embed", "inputs": {"TEXT": ["a cat", "a kitten"]}},
    "audio": {"model": "audio_segments", "inputs": {"AUDIO": [0, 0.5, 0], "SAMPLE_RATE": 50}},
    "a decoupled model": {"model": "spell", "inputs": {"TEXT": "cat"}},
}
_QUERY = {"model": TEXT, "version": TEXT, "timeout_ms": MILLIS}
_FILE = {"type": "string", "format": "binary"}
# Swagger UI offers a file picker only for a part that has a name.
_FORM = api.map_of(_FILE) | {
    "description": "One part for each input, named after it. IMAGE is that of `image_summary`.",
    "properties": {"IMAGE": _FILE},
}
_COLLECTED = api.object_of(["responses"], responses=api.list_of(api.ref("InferReply")))

PATHS = {
    "/infer": api.post(
        "inference",
        "Run a model; datatypes and shapes come from its metadata",
        [api.parameter(name, "query", schema) for name, schema in _QUERY.items()],
        api.as_json(
            api.ref("InferRequest"),
            examples={name: {"value": value} for name, value in _EXAMPLES.items()},
        )
        | {"multipart/form-data": {"schema": _FORM}}
        | {"application/octet-stream": {"schema": _FILE}},
        api.as_json({"anyOf": [api.ref("InferReply"), _COLLECTED]}) | api.EVENTS,
    )
}
