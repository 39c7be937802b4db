"""Writes text as vLLM's or either of TensorRT-LLM's models does, whichever's inputs it has.

The prompt may hold a script, such as `<<{"say": ["a", "b"], "pause": 0.1}>>`. Each item is a token,
whose characters are its bytes. `"then"` may be `repeat`, `fail` or a finish reason. `"error"` is
the text of a failure. With `"pieces"`, a token that is decoded alone loses its space, as in
SentencePiece. The journal has each request's inputs, and `cancelled` has the prompt of each that
was cancelled. It never heeds `stop`.
"""

import itertools
import json
import re
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.decoupled = triton.using_decoupled_model_transaction_policy(config)
        inputs = [spec["name"] for spec in config["input"]]
        self.is_vllm, self.is_llm_api = "sampling_parameters" in inputs, "streaming" in inputs
        self.accumulates = self.is_llm_api or "accumulate_tokens" in config["parameters"]
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]

    def execute(self, requests):
        if not self.decoupled:
            return [next(self.responses(request)) for request in requests]
        for request in requests:
            threading.Thread(target=self.send, args=[request], daemon=True).start()
        return None

    def send(self, request):
        sender = request.get_response_sender()
        for response in self.responses(request):
            sender.send(response)
        sender.send(flags=FINAL)

    def note(self, file, value):
        with open(self.control / file, "a") as lines:
            lines.write(json.dumps(value) + "\n")

    def responses(self, request):
        given = {}
        for tensor in request.inputs():
            cells = tensor.as_numpy().ravel().tolist()
            cells = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in cells]
            given[tensor.name()] = cells if "stop" in tensor.name() else cells[0]
        if self.is_vllm:
            given["sampling_parameters"] = json.loads(given.get("sampling_parameters", "{}"))
        self.note("journal", given)
        if self.is_llm_api:
            given = {name.removeprefix("sampling_param_"): x for name, x in given.items()}
            given["stream"] = given.get("streaming")
            given["exclude_input_in_output"] = given.get("exclude_input_from_output")
        prompt, stream = given["text_input"], given.get("stream")
        script = json.loads((re.findall(r"<<(\{.*?\})>>", prompt) or ["{}"])[-1])
        tokens = [token.encode("latin-1") for token in script.get("say", ["a", " b", " c"])]
        most = given.get("sampling_parameters", given).get("max_tokens", 16)
        echoes = not given.get("exclude_input_in_output") and not (self.is_vllm and stream)
        text, count = prompt.encode() if echoes else b"", 0
        then = script.get("then")
        for token in itertools.islice(
            itertools.cycle(tokens) if then == "repeat" else tokens, most
        ):
            time.sleep(script.get("pause", 0))
            if request.is_cancelled():
                self.note("cancelled", prompt)
                return
            text, count = text + token, count + 1
            if stream and self.accumulates:
                yield self.response(given, text.decode(errors="replace").encode(), 1, "None")
            elif stream:
                loses_space = script.get("pieces") and not self.is_vllm
                yield self.response(given, text.removeprefix(b" " * bool(loses_space)), 1, "None")
                text = b""
        if then == "fail" or (stream and not self.decoupled):
            error = triton.TritonError(script.get("error", "Error generating stream"))
            yield triton.InferenceResponse(error=error)
        elif self.is_vllm or self.is_llm_api or not stream:
            reason = "length" if count == most else then or "stop"
            yield self.response(given, text, 0 if stream else count, reason)

    def response(self, given, text, tokens, reason):
        count_type, shape = (np.uint32, ()) if self.is_vllm else (np.int32, (1, 1))
        reports = {
            "finish_reason": np.array([reason], object),
            "num_input_tokens": np.full(shape, len(given["text_input"].split()), count_type),
            "num_output_tokens": np.full(shape or 1, tokens, count_type),
        }
        tensors = [triton.Tensor(n, x) for n, x in reports.items() if given.get(f"return_{n}")]
        return triton.InferenceResponse(
            [triton.Tensor("text_output", np.array([text], object)), *tensors]
        )
