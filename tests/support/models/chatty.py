"""Prints as many numbered lines of 1,000 characters as X says, and returns X as Y."""

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return list(map(self.respond, requests))

    def respond(self, request):
        x = triton.get_input_tensor_by_name(request, "X").as_numpy()
        for index in range(int(x[0])):
            print(f"chat {index} ".ljust(1000, "."), flush=True)
        return triton.InferenceResponse([triton.Tensor("Y", x)])
