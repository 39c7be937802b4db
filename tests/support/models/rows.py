"""Returns each input under its own name, and in ROWS the number of rows in each row's request.

A row whose ID is -1 gets an error, -2 an exception that fails Triton's whole batch, and -3 is left
out of the reply. Errors quote the request's IDs. The parameter `add` is added to each ID, and a
batch takes `sleep_ms`. The file `hang` in its control folder stops it. It notes the IDs
of each request in `journal` there.
"""

import json
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]

    def execute(self, requests):
        with open(self.control / "journal", "a") as journal:
            journal.writelines(f"{ids_of(request).tolist()}\n" for request in requests)
        while (self.control / "hang").exists():
            time.sleep(0.005)
        time.sleep(json.loads(requests[0].parameters()).get("sleep_ms", 2) / 1000)
        return list(map(self.respond, requests))

    def respond(self, request):
        ids, order = ids_of(request), json.loads(request.parameters())
        if -2 in ids:
            raise ValueError(f"cannot take {sorted(set(ids.tolist()))}")
        if -1 in ids:
            message = f"cannot take {sorted(set(ids.tolist()))}"
            error = triton.TritonError(message, triton.TritonError.INVALID_ARG)
            return triton.InferenceResponse(error=error)
        outputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        outputs["ID"] = outputs["ID"] + np.int32(order.get("add", 0))
        outputs["ROWS"] = np.full((len(ids), 1), len(ids), np.int32)
        tensors = [triton.Tensor(name, values[ids != -3]) for name, values in outputs.items()]
        return triton.InferenceResponse(tensors)


def ids_of(request):
    return triton.get_input_tensor_by_name(request, "ID").as_numpy().ravel()
