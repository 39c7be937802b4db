"""TensorRT-LLM's current model, which is built on its LLM API."""

import re

from gateway.tensors.model import Model
from gateway.text.engines.engine import Engine, Generation, Value
from gateway.text.engines.trtllm_sampling import sampling_inputs

_PREFIX = "sampling_param_"


class TensorRtLlm(Engine):
    stream_input = "streaming"
    no_echo_input = f"{_PREFIX}exclude_input_from_output"
    one_token = f"{_PREFIX}max_tokens", 1
    always_sent = frozenset({"text_input", stream_input, no_echo_input, one_token[0]})
    too_long = re.compile(
        "should not exceed max_(num_tokens|seq_len)|exceeds? maximum input length"
        "|`default_max_tokens` .{0,40}must be greater than 0"
    )

    @classmethod
    def fits(cls, model: Model) -> bool:
        return any(name.startswith(_PREFIX) for name in model.inputs)

    @property
    def repeats_itself(self) -> bool:
        return True

    def own_inputs(self, generation: Generation) -> dict[str, Value]:
        """Never its stop strings: it hands them to its tokenizer as bytes, which fails."""
        return sampling_inputs(self.model, generation, lambda name: _PREFIX + name)
