"""The KServe v2 inference routes in the OpenAPI document."""

from gateway.frontends.http import openapi as api
from gateway.frontends.http.openapi import PARAMETERS, TEXT, VALUE
from gateway.tensors.tensor import BYTES, DTYPES, MAX_RANK

SCHEMAS = {
    "V2Tensor": api.object_of(
        ["name", "shape", "datatype"],
        False,
        name=TEXT,
        shape={**api.list_of({"type": "integer", "minimum": 0}), "maxItems": MAX_RANK},
        datatype={"enum": [*DTYPES, BYTES]},
        data=VALUE,
        parameters=PARAMETERS,
    ),
    "V2Request": api.object_of(
        [],
        False,
        id=TEXT,
        inputs=api.list_of(api.ref("V2Tensor")),
        outputs=api.list_of(api.object_of(["name"], False, name=TEXT, parameters=PARAMETERS)),
        parameters=PARAMETERS,
    ),
    "V2Reply": api.object_of(
        ["model_name", "model_version", "outputs"],
        False,
        model_name=TEXT,
        model_version=TEXT,
        outputs=api.list_of(api.ref("V2Tensor")),
    ),
}

_OBJECT = {"type": "object"}
_V2_REPLY: api.Schema = api.as_json(api.ref("V2Reply")) | {"application/octet-stream": {}}
_ACTIONS = (
    ("infer", "Run a model", api.ref("V2Request"), _V2_REPLY),
    ("generate", "Run a model on named values", _OBJECT, api.as_json(_OBJECT)),
    ("generate_stream", "The same, as server-sent events", _OBJECT, api.EVENTS),
)
# For the demo's models.
_TEXT_INPUT = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["hello"]}
_EXAMPLES = {
    "infer": {"name": "shout", "version": "1", "body": {"inputs": [_TEXT_INPUT]}},
    "generate": {"name": "shout", "version": "1", "body": {"text_input": "hello"}},
    "generate_stream": {"name": "spell", "version": "1", "body": {"TEXT": "cat"}},
}

PATHS = {
    f"/v2/models/{{name}}{middle}/{action}": api.post(
        "KServe v2",
        summary,
        [api.parameter(n, "path", TEXT) | {"example": _EXAMPLES[action][n]} for n in names],
        api.as_json(body, example=_EXAMPLES[action]["body"]),
        reply,
    )
    for action, summary, body, reply in _ACTIONS
    for middle, names in (("", ["name"]), ("/versions/{version}", ["name", "version"]))
}
