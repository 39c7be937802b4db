"""Takes token ids, as a BERT does. Padding gets huge values, which spoil any mean that has them.

A token's vector holds its id, its place, the sum of its text's ids, and ones. The score is the sum
of the ids of the second text. The journal has the shape of each request.
"""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.outputs = json.loads(args["model_config"])["output"]
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]

    def execute(self, requests):
        return [self.answer({t.name(): t.as_numpy() for t in each.inputs()}) for each in requests]

    def answer(self, given):
        ids = given["input_ids"]
        mask, types = given.get("attention_mask", ids * 0 + 1), given.get("token_type_ids", ids * 0)
        with open(self.control / "journal", "a") as journal:
            print(list(ids.shape), file=journal)
        states = np.ones((*ids.shape, max(self.outputs[0]["dims"][-1], 4)), np.float32)
        states[..., 0], states[..., 1] = ids, np.arange(ids.shape[-1])
        states[..., 2] = (ids * mask).sum(axis=-1, keepdims=True)
        states[mask == 0] = 60_000
        found = {
            "last_hidden_state": states,
            "pooler_output": -states[..., 0, :],
            "sentence_embedding": 2 * states[..., 0, :],
            "logits": (ids * mask * types).sum(axis=-1, keepdims=True),
        }
        return triton.InferenceResponse(
            [
                triton.Tensor(
                    spec["name"],
                    found[spec["name"]].astype(triton.triton_string_to_numpy(spec["data_type"])),
                )
                for spec in self.outputs
            ]
        )
