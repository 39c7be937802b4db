"""GET /docs: Swagger UI, with nothing loaded from another host."""

import json
from html import escape
from string import Template

from fastapi import APIRouter, Request, Response
from fastapi.encoders import jsonable_encoder
from fastapi.openapi.docs import get_swagger_ui_oauth2_redirect_html

from gateway.frontends.status import files

router = APIRouter(include_in_schema=False)

# Swagger UI sets styles inline. A route that the user adds may get its tokens from another host.
_POLICY = "script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; connect-src *"
_PAGE = Template((files.STATIC / "docs.html").read_text("utf-8"))


@router.get("/docs")
async def docs(request: Request) -> Response:
    app = request.app
    options = {"parameters": app.swagger_ui_parameters, "oauth": app.swagger_ui_init_oauth}
    return _page(request, jsonable_encoder(options), 200)


def docs_without_key(request: Request) -> Response | None:
    """A browser cannot send a key with a link. So its 401 is a page that asks for one."""
    if "text/html" not in request.headers.get("accept", ""):
        return None
    response = _page(request, {}, 401)
    response.headers["www-authenticate"] = "Bearer"
    return response


@router.get("/docs/oauth2-redirect")
async def oauth2_redirect() -> Response:
    return get_swagger_ui_oauth2_redirect_html()


def _page(request: Request, options: object, status: int) -> Response:
    """Its links are relative, so that it works behind a proxy that adds a prefix."""
    root = ".." if request.scope["raw_path"].endswith(b"/") else "."
    text = _PAGE.substitute(root=root, options=escape(json.dumps(options)))
    return files.html(text, _POLICY, status)
