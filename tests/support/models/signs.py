"""Two outputs whose sizes depend on the values: those of X above 0, and the others."""

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return list(map(self.split, requests))

    def split(self, request):
        x = triton.get_input_tensor_by_name(request, "X").as_numpy()
        tensors = [triton.Tensor("ABOVE", x[x > 0]), triton.Tensor("REST", x[x <= 0])]
        return triton.InferenceResponse(tensors)
