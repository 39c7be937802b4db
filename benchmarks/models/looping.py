"""Returns X as Y. It takes 2 ms over each request, however many rows that has."""

import time

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return list(map(self.respond, requests))

    def respond(self, request):
        time.sleep(0.002)
        return triton.InferenceResponse([triton.Tensor("Y", request.inputs()[0].as_numpy())])
