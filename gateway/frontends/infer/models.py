"""GET /models: the models, and how to call each."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from gateway.config.settings import Settings
from gateway.frontends.directory import Directory
from gateway.frontends.http.caller import directory_of
from gateway.frontends.infer.example import example
from gateway.health.state import State
from gateway.routing.aliases import listed
from gateway.routing.merge_rules import is_split
from gateway.tensors.model import Model
from gateway.triton.restrictions import SIGNATURE, Protocol

router = APIRouter(tags=["models"])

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
    body = None
    if directory.access.allows(*SIGNATURE):
        health = directory.worker.health.snapshot.best(model.name, model.version)
        sample = health.probes.sample if health and directory.access.allows(Protocol.CONFIG) else ""
        probe = directory.settings.for_model(model.name).probe
        body = await asyncio.to_thread(example, name, directory.as_shown(model), sample, probe)
    return JSONResponse({**_describe(directory, name, model), "example": body})


def _describe(directory: Directory, name: str, model: Model) -> dict[str, Any]:
    worker, settings, allows = directory.worker, directory.settings, directory.access.allows
    why_not_merged = worker.plans.of(model, settings).why_not_merged
    health = worker.health.snapshot.best(model.name, model.version)
    described: dict[str, Any] = {
        "name": name,
        **_targets(settings, name),
        "loaded": True,
        "version": model.version,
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
        "version": None,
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
