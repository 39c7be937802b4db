"""What a user may build on `create_app`. Run as a script, it tries that under TestClient."""

import asyncio

from fastapi import APIRouter, FastAPI
from fastapi.testclient import TestClient
from starlette.responses import PlainTextResponse

from gateway.app import create_app


class Mark:
    """ASGI middleware that adds a header to the replies that it sees."""

    def __init__(self, app, header):
        self.app, self.header = app, header

    async def __call__(self, scope, receive, send):
        async def marked(message):
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (self.header, b"yes")]
            await send(message)

        await self.app(scope, receive, marked)


def extended():
    app = create_app()
    router, mounted = APIRouter(), FastAPI()

    @app.get("/decorated")
    @router.get("/included")
    @mounted.get("/page")
    def own():
        return PlainTextResponse("own")

    @app.get("/bug")
    async def bug():
        asyncio.get_running_loop().call_soon(lambda: 1 / 0)
        raise RuntimeError("a bug")

    app.include_router(router)
    app.mount("/mounted", mounted)
    app.add_middleware(Mark, header=b"x-inner")
    return app


def wrapped():
    return Mark(extended(), b"x-outer")


if __name__ == "__main__":
    app = extended()
    assert isinstance(app, FastAPI)
    assert {"/infer", "/models", "/health/ready"} <= create_app().openapi()["paths"].keys()
    assert {"/decorated", "/included", "/models"} <= app.openapi()["paths"].keys()
    with TestClient(app, headers={"Authorization": "Bearer first-key"}) as client:
        assert client.get("/decorated").text == "own"
        reply = client.post("/infer", json={"model": "puppet", "inputs": {"X": [1]}})
        assert reply.json()["outputs"]["Y"] == [1], reply.text
