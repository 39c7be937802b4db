"""ms-marco-MiniLM-L6-v2, a BERT that scores a query and a document: ids in, one logit out."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

REPOSITORY = "cross-encoder/ms-marco-MiniLM-L6-v2"
REVISION = "233902d25c440f23af6f7d6e94d2946bac0bee0a"
LAYERS, HEADS = 6, 12

Array = NDArray[Any]


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors", revision=REVISION))
        self.weights = {name.removeprefix("bert."): array for name, array in weights.items()}

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        ids, mask, types = (
            triton.get_input_tensor_by_name(request, name).as_numpy()
            for name in ("input_ids", "attention_mask", "token_type_ids")
        )
        # The first token is always kept, because the score is read from it.
        kept = (mask != 0) | (np.arange(mask.shape[1]) == 0)
        logits = [self.score(ids[row, kept[row]], types[row, kept[row]]) for row in range(len(ids))]
        return triton.InferenceResponse([triton.Tensor("logits", np.array(logits, np.float32))])

    def score(self, ids: Array, types: Array) -> Array:
        x = self.weights["embeddings.word_embeddings.weight"][ids]
        x += self.weights["embeddings.position_embeddings.weight"][: len(ids)]
        x += self.weights["embeddings.token_type_embeddings.weight"][types]
        x = self.norm("embeddings", x)
        for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
            x = self.add(f"{layer}.attention.output", x, self.attend(f"{layer}.attention.self", x))
            x = self.add(f"{layer}.output", x, gelu(self.dense(f"{layer}.intermediate.dense", x)))
        return self.dense("classifier", np.tanh(self.dense("pooler.dense", x[0])))

    def attend(self, name: str, x: Array) -> Array:
        query, key, value = (
            self.dense(f"{name}.{part}", x).reshape(len(x), HEADS, -1).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(1, 2) / query.shape[-1] ** 0.5
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed: Array = shares @ value / shares.sum(axis=-1, keepdims=True)
        return mixed.swapaxes(0, 1).reshape(x.shape)

    def add(self, name: str, x: Array, update: Array) -> Array:
        return self.norm(name, x + self.dense(f"{name}.dense", update))

    def dense(self, name: str, x: Array) -> Array:
        return np.asarray(x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"])

    def norm(self, name: str, x: Array) -> Array:
        x = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-12)
        scale, bias = (self.weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return np.asarray(x * scale + bias)


def gelu(x: Array) -> Array:
    """The usual approximation, since numpy has no erf."""
    return np.asarray(0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x))))
