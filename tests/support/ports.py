"""Sends one request to the gateway and to Triton's own HTTP port, and compares the answers."""

import json

import numpy as np

from gateway.tensors.tensor import DTYPES, FLOATS


def entry(name, datatype, data, shape=None, **more):
    """An input of a v2 request. The shape is that of `data`, unless it is given."""
    shape = list(np.shape(data) if shape is None else shape)
    return {"name": name, "datatype": datatype, "shape": shape, "data": data, **more}


def meaning(reply):
    """A v2 reply's JSON, with each binary output's bytes as "binary" in its entry."""
    offset = int(reply.headers.get("Inference-Header-Content-Length", len(reply.content)))
    body = json.loads(reply.content[:offset])
    for output in body["outputs"]:
        if "data" not in output:
            size = output["parameters"]["binary_data_size"]
            output["binary"], offset = reply.content[offset : offset + size], offset + size
        elif output["datatype"] in FLOATS:  # the gateway writes fewer digits for the same value
            output["data"] = np.array(output["data"], DTYPES[output["datatype"]]).tolist()
    assert offset == len(reply.content)
    return body


def seen(body):
    """What a `witness` model says that it was given."""
    (output,) = [output for output in body["outputs"] if output["name"] == "SEEN"]
    return json.loads(output["data"][0])


class Ports:
    def __init__(self, gateway, triton):
        self.gateway, self.triton = gateway, triton

    def ask(self, method, path, **options):
        """The gateway's reply, and Triton's."""
        http = self.gateway.http
        return [http.request(method, s.url + path, **options) for s in (self.gateway, self.triton)]

    def served(self, method, path, **options):
        replies = self.ask(method, path, **options)
        assert [reply.status_code for reply in replies] == [200, 200], [r.text for r in replies]
        return replies

    def same_json(self, method, path, **options):
        ours, theirs = self.served(method, path, **options)
        assert ours.json() == theirs.json()
        return ours.json()

    def infer(self, model, *inputs, **fields):
        return self.ask("POST", f"/v2/models/{model}/infer", json={"inputs": inputs, **fields})

    def same(self, model, *inputs, **fields):
        return self.same_reply(model, json={"inputs": inputs, **fields})

    def same_reply(self, model, **options):
        ours, theirs = map(meaning, self.served("POST", f"/v2/models/{model}/infer", **options))
        assert ours == theirs
        return ours

    def both_refuse(self, model, *inputs, **fields):
        replies = self.infer(model, *inputs, **fields)
        assert [reply.status_code for reply in replies] == [400, 400], [r.text for r in replies]
