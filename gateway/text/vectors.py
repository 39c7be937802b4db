"""Makes one vector of a text's token vectors, and scales vectors to unit length."""

from collections.abc import Sequence

import numpy as np

from gateway.tensors.tensor import Array


def pool(states: Array, lengths: Sequence[int], how: str) -> Array:
    """`states` is [texts, tokens, width]. What lies beyond a text's length is padding."""
    with np.errstate(all="ignore"):
        # A mean differs from a sum only in scale.
        sums = [
            tokens[: length if how == "mean" else 1].astype(np.float32, copy=False).sum(axis=0)
            for tokens, length in zip(states, lengths, strict=True)
        ]
    return unit_length(np.stack(sums))


def unit_length(vectors: Array) -> Array:
    """A vector of zeros stays as it is."""
    with np.errstate(all="ignore"):
        exact = vectors.astype(np.float64)
        norms = np.linalg.norm(exact, axis=1, keepdims=True)
        scaled: Array = (exact / np.where(norms == 0, 1, norms)).astype(np.float32)
    return scaled
