"""Takes one text, and counts its letters a to h; or takes two, and counts their common words.

A text such as `nan` or `ragged` makes it misbehave. The journal has the size of each request.
"""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.config = json.loads(args["model_config"])
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        *query, texts = (
            [cell.decode(errors="replace") for cell in tensor.as_numpy().ravel()]
            for spec in self.config["input"]
            if (tensor := triton.get_input_tensor_by_name(request, spec["name"])) is not None
        )
        with open(self.control / "journal", "a") as journal:
            print(len(texts), request.parameters(), file=journal)
        if "raise" in texts:
            return triton.InferenceResponse(error=triton.TritonError("it was told to"))
        if query:
            rows = [[len(set(query[0][0].split()) & set(text.split())) - 0.5] for text in texts]
        else:
            rows = [[text.count(letter) for letter in "abcdefgh"] for text in texts]
        spec = self.config["output"][0]
        values = np.array(rows, triton.triton_string_to_numpy(spec["data_type"]))
        values[[text == "nan" for text in texts]] = np.nan
        if not self.config["max_batch_size"] and len(spec["dims"]) == 1:
            values = values.ravel()
        values = values[1:] if "ragged" in texts else values
        return triton.InferenceResponse([triton.Tensor(spec["name"], values)])
