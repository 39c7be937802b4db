from pydantic import BaseModel

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.frontends.application import build_fastapi_app


class Note(BaseModel):
    text: str


def test_the_openapi_document_has_our_routes_beside_those_that_a_user_adds():
    app = build_fastapi_app(LiveSettings(Settings()))
    app.openapi()

    @app.post("/notes")
    def add(note: Note):
        return note

    document = app.openapi()
    assert {"/notes", "/infer", "/v2/models/{name}/infer"} <= document["paths"].keys()
    assert {"Note", "InferRequest", "Error"} <= document["components"]["schemas"].keys()
