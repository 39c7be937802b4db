"""What follows a model: pooling its token vectors, further layers, and activations. No I/O."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gateway.tensors.tensor import Array

Layer = Callable[[Array], Array]


def _weighted_mean(tokens: Array, first: int) -> Array:
    """A token weighs as much as its position, counted from 1."""
    weights = np.arange(first + 1, first + len(tokens) + 1, dtype=np.float32)
    return np.asarray(weights @ tokens / weights.sum())


# Each gets the vectors of one text's tokens, and the position of the first.
POOLINGS: dict[str, Callable[[Array, int], Array]] = {
    "cls": lambda tokens, _: tokens[0],
    "max": lambda tokens, _: tokens.max(axis=0),
    "mean": lambda tokens, _: tokens.sum(axis=0) / len(tokens),
    "mean_sqrt_len_tokens": lambda tokens, _: tokens.sum(axis=0) / math.sqrt(len(tokens)),
    "weightedmean": _weighted_mean,
    "last": lambda tokens, _: tokens[-1],
}


def _sigmoid(values: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -values)))


def _gelu(values: Array) -> Array:
    erf = np.frompyfunc(math.erf, 1, 1)  # numpy has none
    return np.asarray(values * (1 + erf(values / math.sqrt(2)).astype(values.dtype)) / 2)


# By the names of PyTorch's classes.
ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "Sigmoid": _sigmoid,
    "ReLU": lambda values: np.maximum(values, 0),
    "GELU": _gelu,
    "SiLU": lambda values: values * _sigmoid(values),
}


@dataclass(frozen=True, slots=True, eq=False)
class Dense:
    weight: Array  # [out, in]
    bias: Array | float
    activation: Layer
    residual: Layer | None

    def __call__(self, vectors: Array) -> Array:
        result = self.activation(vectors @ self.weight.T + self.bias)
        return result + self.residual(vectors) if self.residual else result


@dataclass(frozen=True, slots=True, eq=False)
class LayerNorm:
    weight: Array
    bias: Array

    def __call__(self, vectors: Array) -> Array:
        centred = vectors - vectors.mean(axis=1, keepdims=True)
        scaled = centred / np.sqrt(centred.var(axis=1, keepdims=True) + 1e-5)
        return np.asarray(scaled * self.weight + self.bias)


def unit_length(vectors: Array) -> Array:
    """A vector of zeros stays as it is."""
    with np.errstate(all="ignore"):
        exact = vectors.astype(np.float64)
        norms = np.linalg.norm(exact, axis=1, keepdims=True)
        scaled: Array = (exact / np.where(norms == 0, 1, norms)).astype(np.float32)
    return scaled


@dataclass(frozen=True, slots=True)
class Pooling:
    """All the steps from a text's token vectors to its one vector."""

    modes: tuple[str, ...]  # their results are laid end to end
    include_prompt: bool = True
    layers: tuple[Layer, ...] = (unit_length,)
    keep: int | None = None  # this many values of the result

    @property
    def takes(self) -> int | None:
        """The width that the first layer with weights needs of the pooled vector."""
        weighted = [each for each in self.layers if isinstance(each, Dense | LayerNorm)]
        return weighted[0].weight.shape[-1] if weighted else None

    def width(self, token_width: int) -> int:
        dense = [len(each.weight) for each in self.layers if isinstance(each, Dense)]
        width = dense[-1] if dense else token_width * len(self.modes)
        return min(width, self.keep or width)

    def __call__(self, states: Array, lengths: Sequence[int], prompt_tokens: int) -> Array:
        """`states` is [texts, tokens, width]. What lies beyond a text's length is padding."""
        first = 0 if self.include_prompt else prompt_tokens
        vectors = np.zeros((len(states), len(self.modes), states.shape[-1]), np.float32)
        with np.errstate(all="ignore"):
            for row, length in enumerate(lengths):
                if len(tokens := states[row, first:length].astype(np.float32, copy=False)):
                    vectors[row] = [POOLINGS[mode](tokens, first) for mode in self.modes]
            result: Array = vectors.reshape(len(states), -1)
            for layer in self.layers:
                result = layer(result)
        return np.ascontiguousarray(result[:, : self.keep], np.float32)
