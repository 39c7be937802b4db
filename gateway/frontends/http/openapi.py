"""The OpenAPI entries of the inference routes, which do not pass through FastAPI's own."""

from typing import Any

from gateway.tensors.tensor import BYTES, DTYPES, MAX_RANK

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_FILE: Schema = {"type": "string", "format": "binary"}
_MILLIS: Schema = {"type": "number", "exclusiveMinimum": 0}
_VALUE: Schema = {
    "description": 'A number, boolean, string or {"b64": "..."}, or lists of them, nested to shape.'
}


def _object(required: list[str], closed: bool = True, **properties: Schema) -> Schema:
    return {
        "type": "object",
        "required": required,
        "properties": properties,
        "additionalProperties": not closed,
    }


def _map(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


_PARAMETERS = _map({"type": ["string", "number", "boolean"]})

_SCHEMAS = {
    "Error": _object(
        ["error", "code", "request_id"], False, error=_TEXT, code=_TEXT, request_id=_TEXT
    ),
    "InferRequest": _object(
        [],
        model={**_TEXT, "description": "Required, here or in the query."},
        inputs=_map(_VALUE),
        version={"type": ["string", "integer"]},
        outputs=_list(_TEXT),
        parameters=_PARAMETERS,
        timeout_ms=_MILLIS,
        id=_TEXT,
    ),
    "InferReply": _object(
        ["id", "model", "version", "outputs"],
        False,
        id=_TEXT,
        model=_TEXT,
        version=_TEXT,
        outputs=_map(_VALUE),
        parameters=_PARAMETERS,
    ),
    "V2Tensor": _object(
        ["name", "shape", "datatype"],
        name=_TEXT,
        shape={**_list({"type": "integer", "minimum": 0}), "maxItems": MAX_RANK},
        datatype={"enum": [*DTYPES, BYTES]},
        data=_VALUE,
        parameters=_PARAMETERS,
    ),
    "V2Request": _object(
        [],
        id=_TEXT,
        inputs=_list(_ref("V2Tensor")),
        outputs=_list(_object(["name"], name=_TEXT, parameters=_PARAMETERS)),
        parameters=_PARAMETERS,
    ),
    "V2Reply": _object(
        ["model_name", "model_version", "outputs"],
        False,
        model_name=_TEXT,
        model_version=_TEXT,
        outputs=_list(_ref("V2Tensor")),
    ),
}

_EXAMPLES = {
    "sentences": {"model": "embed", "inputs": {"TEXT": ["a cat", "a kitten"]}},
    "audio": {"model": "audio_segments", "inputs": {"AUDIO": [0, 0.5, 0], "SAMPLE_RATE": 50}},
    "a decoupled model": {"model": "spell", "inputs": {"TEXT": "cat"}},
}
_ERROR = {"description": "An error", "content": {"application/json": {"schema": _ref("Error")}}}
_EVENTS: Schema = {"text/event-stream": {}}


def _parameter(name: str, place: str, schema: Schema) -> Schema:
    return {"name": name, "in": place, "required": place == "path", "schema": schema}


def _post(tag: str, summary: str, parameters: list[Schema], body: Schema, reply: Schema) -> Schema:
    headers = [
        _parameter("X-Timeout-Ms", "header", _MILLIS),
        _parameter("X-Priority", "header", {"enum": ["high", "normal", "low"]}),
        _parameter("X-Request-Id", "header", _TEXT),
    ]
    operation = {
        "tags": [tag],
        "summary": summary,
        "parameters": parameters + headers,
        "requestBody": {"content": body},
        "responses": {"200": {"description": "The model's answer", "content": reply}},
    }
    return {"post": operation}


def _json(schema: Schema, **more: object) -> Schema:
    return {"application/json": {"schema": schema, **more}}


def complete(document: Schema) -> Schema:
    examples = {name: {"value": value} for name, value in _EXAMPLES.items()}
    collected = _object(["responses"], responses=_list(_ref("InferReply")))
    query = {"model": _TEXT, "version": _TEXT, "timeout_ms": _MILLIS}
    paths = {
        "/infer": _post(
            "inference",
            "Run a model; datatypes and shapes come from its metadata",
            [_parameter(name, "query", schema) for name, schema in query.items()],
            _json(_ref("InferRequest"), examples=examples)
            | {"multipart/form-data": {"schema": _map(_FILE)}}
            | {"application/octet-stream": {"schema": _FILE}},
            _json({"anyOf": [_ref("InferReply"), collected]}) | _EVENTS,
        )
    }
    anything = _json({"type": "object"})
    binary: Schema = {"application/octet-stream": {}}
    for action, summary, body, reply in (
        ("infer", "Run a model", _json(_ref("V2Request")), _json(_ref("V2Reply")) | binary),
        ("generate", "Run a model on named values", anything, anything),
        ("generate_stream", "The same, as server-sent events", anything, _EVENTS),
    ):
        for middle, names in (("", ["name"]), ("/versions/{version}", ["name", "version"])):
            parameters = [_parameter(name, "path", _TEXT) for name in names]
            path = f"/v2/models/{{name}}{middle}/{action}"
            paths[path] = _post("KServe v2", summary, parameters, body, reply)
    document["paths"] = paths | document["paths"]
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"] |= {"4XX": _ERROR, "5XX": _ERROR}
    bearer = {"bearer": {"type": "http", "scheme": "bearer"}}
    document["components"] = {"schemas": _SCHEMAS, "securitySchemes": bearer}
    document["security"] = [{}, {"bearer": []}]
    return document
