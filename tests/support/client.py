"""Small client-side pieces that many tests need."""

import json
import socket

import numpy as np

from gateway.tensors.tensor import DTYPES


def assert_error(response, status, code, *phrases):
    body = response.json()
    assert (response.status_code, body.get("code")) == (status, code), body
    assert body["request_id"] == response.headers["x-request-id"]
    assert "Traceback" not in body["error"]
    for phrase in phrases:
        assert phrase in body["error"]


def binary_request(inputs, **fields):
    """`content` and `headers` of a v2 request for {name: (datatype, shape, bytes)}."""
    entries = [
        {"name": n, "datatype": t, "shape": list(s), "parameters": {"binary_data_size": len(d)}}
        for n, (t, s, d) in inputs.items()
    ]
    parameters = {"binary_data_output": True, **fields.pop("parameters", {})}
    header = json.dumps({"inputs": entries, "parameters": parameters, **fields}).encode()
    return {
        "content": b"".join([header, *(data for _, _, data in inputs.values())]),
        "headers": {
            "Inference-Header-Content-Length": str(len(header)),
            "Accept-Encoding": "identity",
        },
    }


def fp32_request(x, **fields):
    return binary_request({"X": ("FP32", x.shape, x.astype(np.float32).tobytes())}, **fields)


def binary_outputs(headers, content):
    """{name: (datatype, shape, bytes)} from a v2 reply whose outputs are all binary."""
    offset = int(headers["Inference-Header-Content-Length"])
    outputs = {}
    for entry in json.loads(content[:offset])["outputs"]:
        size = entry["parameters"]["binary_data_size"]
        outputs[entry["name"]] = entry["datatype"], tuple(entry["shape"]), content[offset:][:size]
        offset += size
    return outputs


def arrays(response):
    assert response.status_code == 200, response.text
    outputs = binary_outputs(response.headers, response.content)
    return {n: np.frombuffer(d, DTYPES[t]).reshape(s) for n, (t, s, d) in outputs.items()}


def events(lines):
    """(name, data) for each server-sent event; the name is None where there is none."""
    name = None
    for line in lines:
        if line.startswith("event: "):
            name = line[7:]
        elif line.startswith("data: "):
            yield name, json.loads(line[6:])
            name = None


def open_request(port, body, path="/infer", length=None, headers=""):
    """A socket on which a request has been sent, for tests that hang up or stall."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: t\r\nContent-Length: {length or len(body)}\r\n{headers}"
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    connection.sendall(f"{head}\r\n".encode() + body)
    return connection


class SharedFile:
    """Lets http.client read several replies from one buffered file, without closing it."""

    def __init__(self, connection):
        self._file = connection.makefile("rb")

    def makefile(self, _):
        return self

    def close(self):
        pass

    def release(self):
        self._file.close()

    def __getattr__(self, name):
        return getattr(self._file, name)
