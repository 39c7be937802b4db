"""A toy for the completions and chat routes: it answers with the prompt in capitals."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [shout(request) for request in requests]


def shout(request: Any) -> Any:
    words = triton.get_input_tensor_by_name(request, "text_input").as_numpy()[0].split()
    if (most := triton.get_input_tensor_by_name(request, "max_tokens")) is not None:
        words = words[: most.as_numpy()[0]]
    text = b" ".join(words).decode(errors="replace").upper().encode()
    return triton.InferenceResponse([triton.Tensor("text_output", np.array([text], object))])
