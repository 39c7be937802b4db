"""Returns as many bytes as COUNT says, each of them 100. A decoupled one does so three times."""

import json

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.decoupled = triton.using_decoupled_model_transaction_policy(
            json.loads(args["model_config"])
        )

    def execute(self, requests):
        if not self.decoupled:
            return list(map(self.respond, requests))
        for request in requests:
            sender = request.get_response_sender()
            for _ in range(3):
                sender.send(self.respond(request))
            sender.send(flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        return None

    def respond(self, request):
        counts = request.inputs()[0].as_numpy()
        y = np.full((len(counts), counts.max()), 100, np.uint8)
        return triton.InferenceResponse([triton.Tensor("Y", y)])
