"""The rate of /v1/embeddings, as a ratio to that of /infer on the same gateway and model."""

import base64
import json
import statistics

import numpy as np

from benchmarks.measure import met, print_table, spread
from benchmarks.throughput.rounds import Side, alternate, ratios
from benchmarks.throughput.work import Work

SENTENCE = "The gateway checks each request, and runs it on Triton."
CONNECTIONS = 16
CASES = (
    ("The demo's `embed`, 1 text", "embed", 1),
    ("A model that costs nothing, 1 text", "free", 1),
    ("A model that costs nothing, 32 texts", "free", 32),
)


class Embeddings(Work):
    def check(self, response, content):
        if response.status != 200:
            raise RuntimeError(f"{self.path} answered {response.status}: {content[:300]!r}")
        vectors = [item["embedding"] for item in json.loads(content)["data"]]
        if isinstance(vectors[0], str):
            vectors = [np.frombuffer(base64.b64decode(vector), "<f4") for vector in vectors]
        if not np.allclose(np.ravel(vectors), self.expected, rtol=0, atol=self.tolerance):
            raise RuntimeError(f"{self.path} gave a wrong answer: {content[:300]!r}")


def run(triton, gateway, options):
    rows = []
    for title, model, count in CASES:
        texts = [SENTENCE] * count
        expected = np.ravel(gateway.infer(model, {"TEXT": texts}).json()["outputs"]["EMBEDDING"])
        body = json.dumps({"model": model, "inputs": {"TEXT": texts}}).encode()
        sides = {"infer": Side(Work("/infer", body, expected, tolerance=1e-4), gateway)}
        for form in ("base64", "float"):
            body = json.dumps({"model": model, "input": texts, "encoding_format": form}).encode()
            sides[form] = Side(
                Embeddings("/v1/embeddings", body, expected, tolerance=1e-4), gateway
            )
        results = alternate(triton, sides, CONNECTIONS, options.rounds, options.seconds)
        infer = results.pop("infer")
        for form, rounds in results.items():
            found = ratios(rounds, infer)
            rates = (statistics.median(each.rate for each in side) for side in (infer, rounds))
            cpu = (
                statistics.median(each.front_cpu_ms for each in side) for side in (infer, rounds)
            )
            rows.append(
                [
                    title,
                    form,
                    *(f"{rate:,.0f}" for rate in rates),
                    spread(found),
                    " and ".join(f"{ms:.3f}" for ms in cpu),
                    met(statistics.median(found) >= 0.9),
                ]
            )
    head = ["Requests", "Format", "`/infer`, a second", "`/v1/embeddings`, a second", "Ratio"]
    head += ["Gateway CPU for each, ms", "Within 10%"]
    print_table(head, rows, f"Embeddings, {CONNECTIONS} connections")
