"""Cuts the zeros off the end of X, as far as the longest row of its request allows."""

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return list(map(self.cut, requests))

    def cut(self, request):
        x = triton.get_input_tensor_by_name(request, "X").as_numpy()
        return triton.InferenceResponse([triton.Tensor("X", x[:, : x.any(axis=0).sum()].copy())])
