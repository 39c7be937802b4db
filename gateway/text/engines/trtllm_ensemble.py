"""TensorRT-LLM before 1.3: its `ensemble` and `tensorrt_llm_bls`, and models that copy them."""

import json
import re

from gateway.tensors.model import Model
from gateway.text.engines.engine import ANY_OBJECT, Engine, Generation, Value
from gateway.text.engines.trtllm_sampling import sampling_inputs

_GUIDE_TYPE, _GUIDE = "guided_decoding_guide_type", "guided_decoding_guide"
_OLDER_NAMES = {"seed": "random_seed", "min_tokens": "min_length"}


class TensorRtLlmEnsemble(Engine):
    stream_input = "stream"
    no_echo_input = "exclude_input_in_output"
    one_token = "max_tokens", 1
    # Its first releases require their lists of words.
    always_sent = frozenset(
        {"text_input", stream_input, no_echo_input, "max_tokens", "stop_words", "bad_words"}
    )
    too_long = re.compile("exceeds maximum input length|should not exceed max_")

    @classmethod
    def fits(cls, model: Model) -> bool:
        return True

    @property
    def enforces_schemas(self) -> bool:
        return _GUIDE_TYPE in self.model.inputs and _GUIDE in self.model.inputs

    @property
    def repeats_itself(self) -> bool:
        given = self.model.parameters.get("accumulate_tokens", "")
        return given.lower() in ("true", "yes", "1", "t")

    @property
    def decodes_tokens_alone(self) -> bool:
        return not self.repeats_itself

    def own_inputs(self, generation: Generation) -> dict[str, Value]:
        inputs = sampling_inputs(self.model, generation, self._input_for)
        if generation.stops and -1 in getattr(self.model.inputs.get("stop_words"), "dims", ()):
            inputs["stop_words"] = generation.stops
        if generation.schema == ANY_OBJECT:
            inputs[_GUIDE_TYPE] = "json"
        elif generation.schema is not None:
            inputs |= {_GUIDE_TYPE: "json_schema", _GUIDE: json.dumps(generation.schema)}
        return inputs

    def _input_for(self, name: str) -> str:
        return name if name in self.model.inputs else _OLDER_NAMES.get(name, name)
