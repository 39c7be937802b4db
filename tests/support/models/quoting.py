"""Runs its whole batch as one, and quotes bad input in its errors. It returns TEXT.

A TEXT that begins with `raise ` fails the batch with an exception that quotes the rest. One that
begins with a status, as in `INVALID_ARG some text`, gives every request of the batch an error with
that status and exactly that text. `sleep 13` takes so many seconds.

A batch takes the parameter `seconds` of its config. With `lingers`, it answers through response
senders, and goes on for so many seconds after an error. The file `broken` in its control folder
makes it raise, and `hang` stops it. It notes each request's id in `journal` there, and each start
in `starts`.
"""

import json
import os
import time
from pathlib import Path

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]
        config = json.loads(args["model_config"])
        given = {k: float(v["string_value"]) for k, v in config.get("parameters", {}).items()}
        self.seconds, self.lingers = given.get("seconds", 0), given.get("lingers", 0)
        self.decoupled = triton.using_decoupled_model_transaction_policy(config)
        (self.control / f"pid-{os.getpid()}").touch()
        self.note("starts", [args["model_version"]])

    def note(self, name, lines):
        with open(self.control / name, "a") as file:
            file.writelines(f"{line}\n" for line in lines)

    def execute(self, requests):
        self.note("journal", [request.request_id() for request in requests])
        while (self.control / "hang").exists():
            time.sleep(0.01)
        time.sleep(self.seconds)
        responses = self.respond(requests)
        if not (self.decoupled or self.lingers):
            return responses
        for request, response in zip(requests, responses, strict=True):
            request.get_response_sender().send(
                response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            )
        time.sleep(self.lingers * responses[0].has_error())
        return None

    def respond(self, requests):
        if (self.control / "broken").exists():
            raise RuntimeError("the database is down")
        inputs = [triton.get_input_tensor_by_name(request, "TEXT") for request in requests]
        for text in [text for tensor in inputs for text in tensor.as_numpy().flat]:
            order, _, rest = text.decode(errors="replace").partition(" ")
            if order == "sleep":
                time.sleep(float(rest))
            elif order == "raise":
                print(rest, flush=True)
                raise ValueError(rest)
            elif order.isupper() and hasattr(triton.TritonError, order):
                status = getattr(triton.TritonError, order)
                errors = [triton.TritonError(rest, status) for _ in requests]
                return [triton.InferenceResponse(error=error) for error in errors]
        return [triton.InferenceResponse([tensor]) for tensor in inputs]
