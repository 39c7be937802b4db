"""Checks its input as other people's models do, and returns X as Y. An error fails its batch.

Parameters of its config: `fewest` values that it takes, `below` which they must be, `varied` if
they may not all be equal, `zeros`, which is "crash" or "hang", and `beyond`, which is "crash" if a
value out of range kills it. It refuses negative values.

Files in its control folder: `hang` or `hang-<version>` stops it, `nonsense` makes it add 1, and
`cold` makes its first inference take 2 s. `broken` makes it raise a sticky error, and so does
`fault`, which a new process clears. `full` makes it raise one that may pass. It notes each
request's id in `journal` there, and each start in `starts`.
"""

import json
import os
import signal
import threading
import time
from pathlib import Path

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]
        self.version, self.cold = args["model_version"], self.has("cold")
        parameters = json.loads(args["model_config"]).get("parameters", {})
        self.rules = {name: value["string_value"] for name, value in parameters.items()}
        (self.control / "fault").unlink(missing_ok=True)
        (self.control / f"pid-{os.getpid()}").touch()
        self.note("starts", self.version)

    def has(self, flag):
        return (self.control / flag).exists()

    def note(self, name, line):
        with open(self.control / name, "a") as file:
            file.write(f"{line}\n")

    def execute(self, requests):
        for request in requests:
            self.note("journal", request.request_id())
        if self.has("broken") or self.has("fault"):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if self.has("full"):
            raise RuntimeError("CUDA out of memory")
        while self.has("hang") or self.has(f"hang-{self.version}"):
            time.sleep(0.01)
        time.sleep(2 if self.cold else float(self.rules.get("seconds", 0)))
        self.cold = False
        return list(map(self.respond, requests))

    def respond(self, request):
        x = triton.get_input_tensor_by_name(request, "X").as_numpy()
        if self.rules.get("zeros") == "crash" and not x.any():
            os.kill(os.getpid(), signal.SIGKILL)
        if self.rules.get("zeros") == "hang" and not x.any():
            threading.Event().wait()
        if x.size < int(self.rules.get("fewest", 0)):
            raise ValueError(f"X needs at least {self.rules['fewest']} values")
        if x.min() < 0 or x.max() >= float(self.rules.get("below", "inf")):
            if self.rules.get("beyond") == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            raise IndexError("X is out of range")
        if "varied" in self.rules and x.min() == x.max():
            raise ValueError("X has no variance")
        return triton.InferenceResponse([triton.Tensor("Y", x + 1 if self.has("nonsense") else x)])
