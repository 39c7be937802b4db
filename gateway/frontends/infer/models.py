"""GET /models: the models, and how to call each."""

import base64
import math
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from gateway.config.settings import Settings
from gateway.frontends.directory import Directory
from gateway.frontends.http.caller import directory_of
from gateway.health.samples import FILES
from gateway.health.state import State
from gateway.routing.aliases import listed
from gateway.routing.merge_rules import is_split
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import FLOATS
from gateway.triton.restrictions import SIGNATURE, Protocol

router = APIRouter(tags=["models"])

_MAX_EXAMPLE_VALUES = 2**20
_FROM_CONFIG = ("max_batch_size", "decoupled", "stateful", "merged", "why_not_merged", "split")


@router.get("/models")
async def list_models(request: Request) -> Response:
    """Every model and alias that takes requests, with its signature and health."""
    directory = directory_of(request)
    found = {name: _describe_unloaded(request, name) for name in await directory.unloaded()}
    found |= {name: _describe(directory, name, each) for name, each in directory.models().items()}
    return JSONResponse({"models": [found[name] for name in sorted(found)]})


@router.get("/models/{name}")
async def show_model(request: Request, name: str) -> Response:
    """One model, with a body for POST /infer as `example`."""
    directory = directory_of(request)
    model = await directory.find(name)
    has_tensors = directory.access.allows(*SIGNATURE)
    example = _example(name, directory.as_shown(model)) if has_tensors else None
    return JSONResponse({**_describe(directory, name, model), "example": example})


def _describe(directory: Directory, name: str, model: Model) -> dict[str, Any]:
    worker, settings, allows = directory.worker, directory.settings, directory.access.allows
    why_not_merged = worker.plans.of(model, settings).why_not_merged
    health = worker.health.snapshot.best(model.name, model.version)
    described: dict[str, Any] = {
        "name": name,
        **_targets(settings, name),
        "loaded": True,
        "versions": worker.cluster.versions(model.name),
        "health": health.state if health else State.ABSENT,
        "inputs": [{**s.describe(), "optional": s.optional} for s in model.inputs.values()],
        "outputs": [spec.describe() for spec in model.outputs.values()],
        "max_batch_size": model.max_batch,
        "decoupled": model.decoupled,
        "stateful": model.sequence_slots > 0,
        "merged": not why_not_merged,
        "why_not_merged": why_not_merged or None,
        "split": is_split(model, settings),
        "retry": _allows_retry(directory, name),
    }
    if not allows(Protocol.CONFIG):
        inputs = [{**each, "optional": None} for each in described["inputs"]]
        described |= dict.fromkeys(_FROM_CONFIG) | {"inputs": inputs}
    if not allows(*SIGNATURE):
        described |= {"inputs": None, "outputs": None}
    return described


def _allows_retry(directory: Directory, name: str) -> bool:
    """For an alias, whichever target a request gets."""
    settings, known = directory.settings, directory.worker.resolver.known
    return all(
        settings.allows_retry(model.names if (model := known(choice)) else [choice.model])
        for choice in listed(settings.aliases, name)
    )


def _describe_unloaded(request: Request, name: str) -> dict[str, Any]:
    """Triton tells nothing more about a model until it is loaded."""
    return {
        "name": name,
        **_targets(request.state.exchange.settings, name),
        "loaded": False,
        "versions": [],
        "health": State.ABSENT,
        "inputs": [],
        "outputs": [],
        **dict.fromkeys(_FROM_CONFIG),
        "retry": None,
    }


def _targets(settings: Settings, name: str) -> dict[str, Any]:
    targets = [
        {"model": each.model, "version": each.version or None, "weight": each.weight}
        for each in settings.aliases.get(name, ())
    ]
    return {"targets": targets} if targets else {}


def _example(name: str, model: Model) -> dict[str, Any] | None:
    specs = model.usual_inputs
    if sum(abs(math.prod(spec.dims)) for spec in specs) > _MAX_EXAMPLE_VALUES:
        return None
    body: dict[str, Any] = {"model": name, "inputs": {s.name: _sample(s) for s in specs}}
    if model.sequence_slots:
        sequence = "example" if model.string_sequence_ids else 1
        body["parameters"] = {"sequence_id": sequence, "sequence_start": True, "sequence_end": True}
    return body


def _sample(spec: TensorSpec) -> object:
    if (spec.datatype, spec.dims) == ("UINT8", (-1,)):
        # Such an input most often takes a picture.
        return {"b64": base64.b64encode(FILES["jpeg"]).decode()}
    value = {"BYTES": "text", "BOOL": False}.get(
        spec.datatype, 0.0 if spec.datatype in FLOATS else 0
    )
    return value if spec.dims == (1,) else np.full(list(map(abs, spec.dims)), value).tolist()
