"""Chooses each token, by the parameters that vLLM takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from llama import Array, softmax

END_OF_TURN = 2  # the id of <|im_end|>


@dataclass
class Sampler:
    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self.random = np.random.default_rng(None if self.seed is None else self.seed % 2**64)

    def choose(self, logits: Array, prompt: list[int], written: list[int]) -> int:
        logits, seen = logits.astype(np.float64), list({*prompt, *written})
        logits[seen] *= self.repetition_penalty ** -np.sign(logits[seen])
        counts = np.bincount(np.array(written, int), minlength=len(logits))
        logits -= self.frequency_penalty * counts + self.presence_penalty * (counts > 0)
        if len(written) < self.min_tokens:
            logits[END_OF_TURN] = -np.inf
        if self.temperature < 1e-5:
            return int(logits.argmax())
        best = np.argsort(-logits)[: self.top_k if self.top_k > 0 else None]
        shares = softmax(logits[best] / self.temperature)
        shares *= (shares.cumsum() - shares < self.top_p) & (shares >= self.min_p * shares[0])
        return int(self.random.choice(best, p=shares / shares.sum()))
