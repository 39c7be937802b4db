"""A toy for the rerank routes: the share of the query's words that a document holds."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [score(request) for request in requests]


def score(request: Any) -> Any:
    query, document = (
        set(triton.get_input_tensor_by_name(request, name).as_numpy()[0].lower().split())
        for name in ("QUERY", "DOCUMENT")
    )
    share = np.array([len(query & document) / max(len(query), 1)], np.float32)
    return triton.InferenceResponse([triton.Tensor("SCORE", share)])
