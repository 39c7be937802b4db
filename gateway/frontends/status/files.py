"""The files that browsers load: the status page's own, and Swagger UI's."""

import functools
import hashlib
from importlib.resources import files
from importlib.resources.abc import Traversable

from fastapi import APIRouter, Request, Response

STATIC = files(__package__) / "static"
_SWAGGER_UI = files("fastapi_offline") / "static"
_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

# By path. None of them holds data, so none needs a key.
ASSETS: dict[str, Traversable] = {
    **{
        f"/status/assets/{file.name}": file
        for file in STATIC.iterdir()
        if file.name.rpartition(".")[2] in _TYPES
    },
    **{f"/docs/{name}": _SWAGGER_UI / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")},
}

router = APIRouter(include_in_schema=False)


def html(text: str, policy: str, status: int = 200) -> Response:
    """`policy` is what the page may load. Nothing else is allowed."""
    rules = f"default-src 'none'; {policy}; base-uri 'none'; form-action 'none'"
    headers = {
        "content-security-policy": f"{rules}; frame-ancestors 'none'",
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cache-control": "no-cache",
    }
    return Response(text, status, headers, "text/html")


@functools.cache
def _read(path: str) -> tuple[bytes, str]:
    content = ASSETS[path].read_bytes()
    return content, f'"{hashlib.sha256(content).hexdigest()[:16]}"'


async def _serve(path: str, request: Request) -> Response:
    content, etag = _read(path)
    headers = {"etag": etag, "cache-control": "no-cache", "x-content-type-options": "nosniff"}
    if request.headers.get("if-none-match") == etag:
        return Response(None, 304, headers)
    return Response(content, 200, headers, _TYPES[path.rpartition(".")[2]])


for _path in ASSETS:
    router.add_route(_path, functools.partial(_serve, _path), ["GET"], _path, False)
