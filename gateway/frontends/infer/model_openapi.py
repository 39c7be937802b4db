"""GET /models/NAME/openapi.json: POST /infer for one model, with its tensors as typed fields.

Tools show descriptions as Markdown or HTML, so no name of a model or a tensor goes into one.
"""

from dataclasses import replace

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from gateway import errors
from gateway.frontends.directory import Directory
from gateway.frontends.http import openapi as api
from gateway.frontends.http.caller import directory_of
from gateway.frontends.http.openapi import MILLIS, TEXT, Schema, ref
from gateway.frontends.infer import body_schemas as bodies
from gateway.frontends.infer.body_schemas import Target
from gateway.frontends.infer.tensor_schemas import any_of
from gateway.routing.aliases import by_weight
from gateway.routing.merge_rules import is_split
from gateway.tensors import fields
from gateway.tensors.model import Model
from gateway.triton.restrictions import SIGNATURE, Protocol

router = APIRouter(tags=["models"])

_ERROR = api.object_of(
    ["error", "code", "request_id"], False, error=TEXT, code=TEXT, request_id=TEXT
)
_ERRORS: dict[type[errors.GatewayError], str] = {
    errors.InvalidRequest: "the request has a mistake",
    errors.Unauthorized: "it has no valid key",
    errors.Forbidden: "it is not allowed",
    errors.NotFound: "there is no such model or version",
    errors.SlowBody: "the upload stalled",
    errors.TooLarge: "it exceeds a limit",
    errors.Overloaded: "it was refused, and is safe to retry",
    errors.RateLimited: "the tenant has passed its rate",
    errors.Bug: "the gateway has a bug",
    errors.ModelError: "the model failed",
    errors.ReplicaLost: "the connection to Triton broke, and the request may have run",
    errors.Unavailable: "no healthy replica has the model",
    errors.DeadlineExceeded: "the deadline passed",
}
_EVENTS = (
    "With `Accept: text/event-stream`. The data of each event is a Reply. "
    "The last event is `done`, or `error` with an Error."
)


@router.get("/models/{name:path}/openapi.json")
async def model_openapi(request: Request, name: str, version: str = "") -> Response:
    """An OpenAPI document for this model alone, from which to generate a typed client."""
    directory, version = directory_of(request), fields.read_version(version)
    usual = await directory.find(name, version)
    # An alias's request may go to any target. Only the usual one is loaded for this.
    choices = by_weight(directory.settings.aliases, name, version)
    others = list(filter(None, map(directory.worker.resolver.known, choices)))
    models = {model.key: model for model in (usual, *others)}
    targets = [_target(directory, model) for model in models.values()]
    first = targets[0].model.signature
    notes = {
        "This alias's targets differ. The schemas cover them all, so a valid request may not "
        "fit the one that it goes to.": any(t.model.signature != first for t in targets),
        "A target of this alias is not loaded, and is not described.": len(others) < len(choices),
        "Triton does not show you the model's config. So each shape has its batch axis, no input "
        "is marked as required, and the reply may have either form.": _hides_config(directory),
    }
    about = " ".join(note for note, applies in notes.items() if applies)
    info = {"title": f"Model {name}", "version": usual.version, "description": about}
    head = {"openapi": "3.1.0", "info": info, "servers": [{"url": _root(request)}]}
    return JSONResponse(head | _route(directory, name, version, targets))


def _root(request: Request) -> str:
    """Relative, so that it holds behind a proxy that adds a prefix. An alias may have slashes."""
    path = request.scope["raw_path"].partition(b"/models/")[2]
    return ".." + "/.." * int(path.count(b"/"))


def _hides_config(directory: Directory) -> bool:
    return not directory.access.allows(Protocol.CONFIG)


def _target(directory: Directory, model: Model) -> Target:
    if _hides_config(directory):
        shown = directory.as_shown(model)
        inputs = {key: replace(spec, optional=True) for key, spec in shown.inputs.items()}
        return Target(replace(shown, inputs=inputs))
    if is_split(model, directory.settings):
        return Target(model)
    # Triton's sequence batcher takes one item in a step. An ensemble may not reach that step.
    most = 1 if model.sequence_slots and not model.steps else model.max_batch
    return Target(model, most, is_split(model, directory.settings, callers_word=True))


def _route(directory: Directory, name: str, version: str, targets: list[Target]) -> Schema:
    has_tensors, hidden = directory.access.allows(*SIGNATURE), _hides_config(directory)
    schemas = bodies.typed(name, targets) if has_tensors else bodies.untyped(name)
    schemas["Error"] = _ERROR
    streams = {False, True} if hidden else {each.model.decoupled for each in targets}
    if True in streams:
        schemas["Responses"] = api.object_of(["responses"], responses=api.list_of(ref("Reply")))
    reply = any_of(ref("Responses" if each else "Reply") for each in sorted(streams))
    events = {"text/event-stream": {"schema": TEXT | {"description": _EVENTS}}}
    body = api.as_json(ref("Request")) | {"multipart/form-data": {"schema": ref("Form")}}
    if hidden or any(len(each.model.usual_inputs) == 1 for each in targets):
        body["application/octet-stream"] = {"schema": bodies.FILE}
    operation = {
        "operationId": "infer",
        "tags": ["inference"],
        "summary": "Run the model",
        "description": _batching(targets[0]),
        "parameters": _parameters(name, version, targets),
        "requestBody": {"required": True, "content": body},
        "responses": {
            "200": {"description": "The model's answer", "content": api.as_json(reply) | events},
            **_error_responses(),
        },
    }
    components: Schema = {"schemas": schemas}
    if directory.settings.needs_keys:
        operation["security"] = [{"bearer": []}]
        components["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
    return {"paths": {"/infer": {"post": operation}}, "components": components}


def _batching(target: Target) -> str:
    text = "A tensor is nested lists, and the lists of one axis must have the same length."
    if target.model.max_batch:
        text += (
            " Send one item as Inputs, and the outputs have no batch axis."
            " In a Batch, every input must have the same number of items."
        )
        if not target.max_rows:
            text += f" A batch of over {target.model.max_batch} runs in pieces."
    return text


def _parameters(name: str, version: str, targets: list[Target]) -> list[Schema]:
    """The model is in the URL, where it also holds for a form or a file."""
    fixed = {"model": name} | ({"version": version} if version else {})
    query = [
        api.parameter(key, "query", bodies.exactly(text, as_default=True)) | {"required": True}
        for key, text in fixed.items()
    ]
    if not version:
        query.append(api.parameter("version", "query", TEXT))
    headers = {
        "X-Timeout-Ms": MILLIS,
        "X-Priority": {**TEXT, "enum": ["high", "normal", "low"]},
        "X-Request-Id": TEXT,
        "X-Routing-Key": TEXT,
    }
    if any(each.caller_may_split for each in targets):
        about = "Says that the items are separate. A Batch may then exceed its maxItems."
        headers["X-Split-Batch"] = {"type": "boolean", "description": about}
    return query + [api.parameter(key, "header", schema) for key, schema in headers.items()]


def _error_responses() -> Schema:
    content, found = api.as_json(ref("Error")), dict[str, Schema]()
    for error, meaning in _ERRORS.items():
        response = found.setdefault(str(error.status), {"description": "", "content": content})
        response["description"] = f"{response['description']} `{error.code}`: {meaning}.".lstrip()
    for status in ("429", "503"):
        found[status]["headers"] = {"Retry-After": {"schema": {"type": "integer"}}}
    return found
