"""Helpers that describe inference routes in OpenAPI, and add them to FastAPI's document."""

import copy
from collections.abc import Sequence
from typing import Any

from gateway.frontends.http.frontend import HttpFrontend

Schema = dict[str, Any]


def object_of(required: list[str], closed: bool = True, **properties: Schema) -> Schema:
    return {
        "type": "object",
        "required": required,
        "properties": properties,
        "additionalProperties": not closed,
    }


def map_of(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def list_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def as_json(schema: Schema, **more: object) -> Schema:
    return {"application/json": {"schema": schema, **more}}


def parameter(name: str, place: str, schema: Schema) -> Schema:
    return {"name": name, "in": place, "required": place == "path", "schema": schema}


TEXT: Schema = {"type": "string"}
MILLIS: Schema = {"type": "number", "exclusiveMinimum": 0}
VALUE: Schema = {
    "description": 'A number, boolean, string, object or {"b64": "..."}, or nested lists of them.'
}
PARAMETERS = map_of({"type": ["string", "number", "boolean"]})
EVENTS: Schema = {"text/event-stream": {}}


def post(tag: str, summary: str, parameters: list[Schema], body: Schema, reply: Schema) -> Schema:
    """One inference route, with the headers that they all take."""
    headers = [
        parameter("X-Timeout-Ms", "header", MILLIS),
        parameter("X-Priority", "header", {"enum": ["high", "normal", "low"]}),
        parameter("X-Split-Batch", "header", {"enum": ["true", "false"]}),
        parameter("X-Request-Id", "header", TEXT),
    ]
    operation = {
        "tags": [tag],
        "summary": summary,
        "parameters": parameters + headers,
        "requestBody": {"content": body},
        "responses": {"200": {"description": "The model's answer", "content": reply}},
    }
    return {"post": operation}


def complete(document: Schema, frontends: Sequence[HttpFrontend]) -> Schema:
    """Adds the inference routes, the error body and the bearer key to FastAPI's own document."""
    paths: Schema = {}
    fields = {"error": TEXT, "code": TEXT, "request_id": TEXT}
    schemas: Schema = {"Error": object_of(list(fields), False, **fields)}
    for frontend in frontends:
        paths |= copy.deepcopy(frontend.openapi_paths)  # a user may edit the document
        schemas |= copy.deepcopy(frontend.openapi_schemas)
    document["paths"] = paths | document["paths"]
    formats = [frontend.errors for frontend in frontends if frontend.errors]
    for path, operations in document["paths"].items():
        name = next((each.schema for each in formats if path.startswith(each.prefix)), "Error")
        error = {"description": "An error", "content": as_json(ref(name))}
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"] |= {"4XX": error, "5XX": error}
    components = document.setdefault("components", {})
    components["schemas"] = schemas | components.get("schemas", {})
    for unused in ("HTTPValidationError", "ValidationError"):  # the body of FastAPI's own 422
        components["schemas"].pop(unused, None)
    components.setdefault("securitySchemes", {})["bearer"] = {"type": "http", "scheme": "bearer"}
    document["security"] = [{}, {"bearer": []}]
    return document
