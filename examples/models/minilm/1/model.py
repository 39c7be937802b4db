"""all-MiniLM-L6-v2 as Triton's ONNX backend would serve it: ids in, token vectors out."""

from typing import Any

import onnxruntime
import triton_python_backend_utils as triton
from huggingface_hub import hf_hub_download

REPOSITORY, REVISION = "Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9"


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        options = onnxruntime.SessionOptions()
        # Spinning threads would take the CPU that the other models need.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        weights = hf_hub_download(REPOSITORY, "onnx/model.onnx", revision=REVISION)
        self.session = onnxruntime.InferenceSession(weights, options)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        feed = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        states = self.session.run(None, feed)[0]
        return triton.InferenceResponse([triton.Tensor("last_hidden_state", states)])
