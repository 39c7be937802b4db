"""Returns LENGTH. A value outside 1 to 100 trips a fault, after which every run fails.

The parameter `says` of its config is the text of that fault, and with `lasts` as `server` it
outlives a reload, as in a backend that runs inside Triton's own process. With `no`, only that
run fails. It notes each LENGTH in `journal` in its control folder, and each start in `starts`.
"""

import json
import os
from pathlib import Path

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]
        given = json.loads(args["model_config"]).get("parameters", {})
        rules = {name: value["string_value"] for name, value in given.items()}
        self.says = rules.get("says", "CUDA error: device-side assert triggered")
        self.lowest = int(rules.get("lowest", 1))
        process = os.getppid() if rules.get("lasts") == "server" else os.getpid()
        self.passes = rules.get("lasts") == "no"
        self.fault = self.control / f"fault-{process}"
        self.note("starts", args["model_version"])

    def note(self, name, line):
        with open(self.control / name, "a") as file:
            file.write(f"{line}\n")

    def execute(self, requests):
        responses = []
        for request in requests:
            length = triton.get_input_tensor_by_name(request, "LENGTH")
            self.note("journal", length.as_numpy().flat[0])
            if not self.lowest <= length.as_numpy().flat[0] <= 100:
                self.fault.touch()
            if self.fault.exists():
                if self.passes:
                    self.fault.unlink()
                raise RuntimeError(self.says)
            responses.append(triton.InferenceResponse([length]))
        return responses
