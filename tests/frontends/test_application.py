import httpx
from fastapi import Response
from pydantic import BaseModel

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.frontends.application import build_fastapi_app


class Note(BaseModel):
    text: str


def test_the_openapi_document_has_our_routes_beside_those_that_a_user_adds():
    app = build_fastapi_app(LiveSettings(Settings()), None)
    app.openapi()

    @app.post("/notes")
    def add(note: Note):
        return note

    document = app.openapi()
    assert {"/notes", "/infer", "/v2/models/{name}/infer"} <= document["paths"].keys()
    assert {"Note", "InferRequest", "Error"} <= document["components"]["schemas"].keys()


def test_a_users_edits_to_the_document_last():
    app = build_fastapi_app(LiveSettings(Settings()), None)
    del app.openapi()["paths"]["/infer"]
    assert "/infer" not in app.openapi()["paths"]


async def test_a_users_handler_answers_a_crash_once_with_our_headers():
    app, handled = build_fastapi_app(LiveSettings(Settings(cors={"origins": ["*"]})), None), []
    app.add_exception_handler(Exception, lambda *_: handled.append(1) or Response(status_code=599))
    app.add_api_route("/bug", lambda: 1 / 0)

    async def served(scope, receive, send):
        await app({**scope, "state": {}}, receive, send)

    transport = httpx.ASGITransport(served, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport) as client:
        reply = await client.get("http://gateway/bug", headers={"Origin": "https://app.test"})
    assert (reply.status_code, handled) == (599, [1])
    assert {"x-request-id", "access-control-allow-origin"} <= set(reply.headers)
