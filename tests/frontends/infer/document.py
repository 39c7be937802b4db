"""A model's OpenAPI document, and calls that are held to it."""

from urllib.parse import quote

from jsonschema import Draft202012Validator


class Document:
    def __init__(self, gateway, name, headers=None, **query):
        self.gateway, self.headers = gateway, headers or {}
        path = f"/models/{quote(name, safe='')}/openapi.json"
        self.whole = gateway.http.get(path, params=query, headers=headers).raise_for_status().json()
        self.schemas = self.whole["components"]["schemas"]
        self.operation = self.whole["paths"]["/infer"]["post"]
        self.parameters = {each["name"]: each for each in self.operation["parameters"]}
        fixed = {key: each["schema"] for key, each in self.parameters.items() if each["required"]}
        self.query = {key: each.get("allOf", [each])[0]["const"] for key, each in fixed.items()}
        for schema in self.schemas.values():
            Draft202012Validator.check_schema(schema)

    def validator(self, schema):
        return Draft202012Validator({**schema, "components": self.whole["components"]})

    def allows(self, body, kind="application/json"):
        return self.validator(self.operation["requestBody"]["content"][kind]["schema"]).is_valid(
            body
        )

    def send(self, headers=None, **options):
        """Whatever the reply is, the document must describe it."""
        headers = self.headers | (headers or {})
        reply = self.gateway.http.post("/infer", params=self.query, headers=headers, **options)
        response = self.operation["responses"][str(reply.status_code)]
        kind = reply.headers["content-type"].partition(";")[0]
        body = reply.json() if kind == "application/json" else reply.text
        self.validator(response["content"][kind]["schema"]).validate(body)
        assert reply.is_success or f"`{body['code']}`" in response["description"]
        return reply

    def call(self, body):
        assert self.allows(body), body
        return self.send(json=body)

    def agreed_verdict(self, body):
        reply = self.send(json=body)
        assert reply.status_code == (200 if self.allows(body) else 400), (body, reply.text)
        return reply.is_success
