"""Sentence embeddings of unit length, from all-MiniLM-L6-v2."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton
from tokenizers import Tokenizer, Truncation

MAX_TOKENS = 256  # as the model was trained; longer texts are cut


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        here = Path(__file__).parent
        tokenizer = Tokenizer.from_file(here / "tokenizer.json")
        tokenizer.padding = None
        tokenizer.truncation = Truncation(max_length=MAX_TOKENS)
        self.tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        # Spinning threads would take the CPU that the gateway beside them needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(str(here / "model.onnx"), options)

    def execute(self, requests: list[Any]) -> list[Any]:
        texts = [read_texts(request) for request in requests]
        vectors = iter(self.embed([text for some in texts for text in some or []]))
        responses = []
        for some in texts:
            if some is None:
                error = triton.TritonError("TEXT must be UTF-8", triton.TritonError.INVALID_ARG)
                responses.append(triton.InferenceResponse(error=error))
            else:
                rows = np.stack([next(vectors) for _ in some])
                responses.append(triton.InferenceResponse([triton.Tensor("EMBEDDING", rows)]))
        return responses

    def embed(self, texts: list[str]) -> Any:
        if not texts:
            return []
        tokens = [self.tokenizer.encode(text).ids for text in texts]
        ids = np.zeros((len(tokens), max(map(len, tokens))), np.int64)
        mask = np.zeros_like(ids)
        for row, some in enumerate(tokens):
            ids[row, : len(some)] = some
            mask[row, : len(some)] = 1
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        summed = (self.session.run(None, feed)[0] * mask[..., None]).sum(axis=1)
        return (summed / np.linalg.norm(summed, axis=1, keepdims=True)).astype(np.float32)


def read_texts(request: Any) -> list[str] | None:
    try:
        cells = triton.get_input_tensor_by_name(request, "TEXT").as_numpy()
        return [cell.decode() for cell in cells.ravel()]
    except UnicodeDecodeError:
        return None
