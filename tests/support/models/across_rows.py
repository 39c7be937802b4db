"""Returns X as Y, changed as the parameter `does` of its config says. Each request is taken alone.

`softmax` is over the rows of the request, as a ranker's is. `quantise` rounds to 8 bits of the
request's range, as a dynamically quantised model does. `noise` adds random numbers.
"""

import json

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"]).get("parameters", {})
        self.does = parameters.get("does", {}).get("string_value")

    def execute(self, requests):
        return list(map(self.respond, requests))

    def respond(self, request):
        x = triton.get_input_tensor_by_name(request, "X").as_numpy()
        if self.does == "softmax":
            x = np.exp(x) / np.exp(x).sum(axis=0)
        elif self.does == "quantise":
            step = max(np.abs(x).max(), 1e-9) / 127
            x = np.round(x / step) * step
        elif self.does == "noise":
            x = x + np.random.default_rng().random(x.shape)
        return triton.InferenceResponse([triton.Tensor("Y", x.astype(np.float32))])
