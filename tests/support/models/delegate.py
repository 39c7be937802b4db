"""Passes its input to the model that its config's parameter `calls` names, and returns the answer.

It passes on no call of another delegate. The parameter `unload` makes the model
unload itself, as vLLM does when its engine dies. `broken` in its control folder fails its load.
"""

import json
from pathlib import Path

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"]
        config = json.loads(args["model_config"])
        self.calls, self.output = config["parameters"].get("calls"), config["output"][0]["name"]
        if (Path(args["model_repository"]).parents[1] / "control" / self.name / "broken").exists():
            raise RuntimeError("the engine does not start")

    def execute(self, requests):
        return list(map(self.respond, requests))

    def respond(self, request):
        x, order = request.inputs()[0], json.loads(request.parameters())
        if order.get("unload"):
            triton.unload_model(self.name)
        if not self.calls or request.request_id() == "inner":
            return triton.InferenceResponse([triton.Tensor("Y", x.as_numpy())])
        reply = triton.InferenceRequest(
            model_name=self.calls["string_value"],
            request_id="inner",
            inputs=[x],
            requested_output_names=[self.output],
        ).exec()
        if reply.has_error():
            return triton.InferenceResponse(error=triton.TritonError(reply.error().message()))
        return triton.InferenceResponse(reply.output_tensors())
