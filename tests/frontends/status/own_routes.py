"""Adds routes of its own at the status page's paths, one after another, and checks who answers."""

import sys

from fastapi.responses import PlainTextResponse
from fastapi.testclient import TestClient

from gateway.app import create_app

KEY = {"Authorization": f"Bearer {sys.argv[1]}"}
app = create_app()
with TestClient(app) as client:
    assert "<title>triton-gateway" in client.get("/").text
    assert client.get("/status", headers=KEY).json()["summary"]

    app.get("/status")(lambda: "own status")
    assert client.get("/status", headers=KEY).json() == "own status"
    assert client.get("/").status_code == 200

    for add in (
        lambda: app.mount("/", PlainTextResponse("own")),
        lambda: app.get("/")(lambda: "own"),
    ):
        add()
        assert client.get("/", headers=KEY).text.strip('"') == "own"
        assert client.get("/").status_code == 401
        assert client.get("/docs/swagger-ui.css").headers["content-type"].startswith("text/css")
        app.routes.pop()
