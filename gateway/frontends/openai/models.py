"""GET /v1/models: the names that these routes can serve for the caller."""

import contextlib
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from gateway.errors import NotFound, Unavailable, quoted
from gateway.frontends.directory import Directory
from gateway.frontends.http.caller import directory_of
from gateway.frontends.openai.codec import ASSETS
from gateway.frontends.openai.signatures import serves_any
from gateway.tensors.model import Model
from gateway.triton.restrictions import SIGNATURE

router = APIRouter(tags=["OpenAI"])


@router.get("/v1/models")
async def list_openai_models(request: Request) -> Response:
    """The models and aliases that can embed, rerank or write text."""
    directory = directory_of(request)
    models = directory.models().items()
    names = [name for name, model in [*models] if await _may_serve(directory, model)]
    names += await directory.unloaded()  # their tensors are not known until they are loaded
    return JSONResponse({"object": "list", "data": list(map(_describe, sorted({*names})))})


@router.get("/v1/models/{name:path}")
async def show_openai_model(request: Request, name: str) -> Response:
    """One entry of that list."""
    directory = directory_of(request)
    if await directory.cold(name):
        return JSONResponse(_describe(name))
    model = await directory.find(name)
    if not await _may_serve(directory, model):
        raise NotFound(
            f"model {quoted(name)} cannot embed, rerank or write text; a request to one of those "
            "routes says what it lacks"
        )
    return JSONResponse(_describe(name))


async def _may_serve(directory: Directory, model: Model) -> bool:
    """To a caller that may not see their tensors, all models look alike."""
    text = directory.settings.for_model(model.name)
    if not directory.access.allows(*SIGNATURE) or serves_any(model, text, None):
        return True
    if text.tokenizer:  # it may lack only a pooling, which its files can name
        with contextlib.suppress(Unavailable):
            return serves_any(model, text, (await ASSETS.get(model.name, text)).recipe.pooling)
    return False


def _describe(name: str) -> dict[str, Any]:
    """Triton does not say when a model was made."""
    return {"id": name, "object": "model", "created": 0, "owned_by": "triton"}
