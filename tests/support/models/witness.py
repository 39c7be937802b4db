"""Returns each input that is also an output, and says in SEEN all that Triton gave it."""

import json

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.config, self.version = json.loads(args["model_config"]), args["model_version"]
        self.outputs = {output["name"] for output in self.config["output"]}

    def execute(self, requests):
        return list(map(self.respond, requests))

    def respond(self, request):
        given = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        seen = {
            "inputs": {name: array.tolist() for name, array in given.items()},
            "parameters": json.loads(request.parameters()),
            "sequence": [request.correlation_id(), request.flags()],
            "timeout": request.timeout(),
            "version": self.version,
        }
        shape = (len(given["X"]), 1) if self.config["max_batch_size"] else 1
        text = json.dumps(seen, sort_keys=True, default=bytes.decode)
        outputs = {name: array for name, array in given.items() if name in self.outputs}
        outputs["SEEN"] = np.full(shape, text, object)
        return triton.InferenceResponse([triton.Tensor(*output) for output in outputs.items()])
