"""SmolLM2-135M, a small Llama, in numpy."""

from typing import Any

import ml_dtypes  # noqa: F401 (teaches numpy the weights' bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

LAYERS, KEY_HEADS, HEAD_WIDTH, ROPE_BASE, MAX_TOKENS = 30, 3, 64, 100_000, 8192

Array = NDArray[Any]
Cache = dict[str, Array]  # each layer's keys and values, for the tokens so far


class Llama:
    def __init__(self, path: str) -> None:
        self.weights = {
            name.removeprefix("model.").removesuffix(".weight"): array.astype(np.float32)
            for name, array in load_file(path).items()
        }

    def logits(self, ids: list[int], cache: Cache) -> Array:
        """Of the token that follows `ids`, which follow those in the cache."""
        start = next(iter(cache.values())).shape[2] if cache else 0
        places = np.arange(start, start + len(ids))
        x = self.weights["embed_tokens"][ids]
        for layer in (f"layers.{index}" for index in range(LAYERS)):
            normed = self.norm(f"{layer}.input_layernorm", x)
            x = x + self.attend(f"{layer}.self_attn", normed, places, cache)
            normed = self.norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self.dense(f"{layer}.mlp.{part}_proj", normed) for part in ("gate", "up"))
            x = x + self.dense(f"{layer}.mlp.down_proj", gate * (1 + np.tanh(gate / 2)) / 2 * up)
        return self.dense("embed_tokens", self.norm("norm", x[-1]))

    def attend(self, name: str, x: Array, places: Array, cache: Cache) -> Array:
        query, key, value = (
            self.dense(f"{name}.{part}_proj", x).reshape(len(x), -1, HEAD_WIDTH).swapaxes(0, 1)
            for part in "qkv"
        )
        new = np.stack([rotate(key, places), value])
        cache[name] = np.concatenate([cache[name], new], axis=2) if name in cache else new
        keys, values = cache[name][:, :, None]
        # Several heads of queries share each head of keys.
        query = rotate(query, places).reshape(KEY_HEADS, -1, len(x), HEAD_WIDTH)
        scores = query @ keys.swapaxes(-1, -2) / HEAD_WIDTH**0.5
        scores[..., np.arange(scores.shape[-1]) > places[:, None]] = -np.inf
        mixed = (softmax(scores) @ values).reshape(-1, len(x), HEAD_WIDTH)
        return self.dense(f"{name}.o_proj", mixed.swapaxes(0, 1).reshape(x.shape))

    def dense(self, name: str, x: Array) -> Array:
        return np.asarray(x @ self.weights[name].T)

    def norm(self, name: str, x: Array) -> Array:
        size = np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)
        return np.asarray(x / size * self.weights[name])


def rotate(x: Array, places: Array) -> Array:
    angles = places[:, None] / ROPE_BASE ** (np.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def softmax(scores: Array) -> Array:
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(shares / shares.sum(axis=-1, keepdims=True))
