"""A Triton model that runs the model.onnx beside it."""

from pathlib import Path

import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, _):
        self.session = onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx"))
        self.output = self.session.get_outputs()[0].name

    def execute(self, requests):
        feeds = [{each.name(): each.as_numpy() for each in r.inputs()} for r in requests]
        results = [self.session.run(None, feed)[0] for feed in feeds]
        return [triton.InferenceResponse([triton.Tensor(self.output, each)]) for each in results]
