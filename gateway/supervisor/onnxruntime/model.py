"""The backend `onnxruntime`, written in Python, since the bundled Triton has no other.

Triton runs this file in a process for each instance. It stays apart from the gateway's package,
so that those start quickly.
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx_config
import onnx_session
import triton_python_backend_utils as triton
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

_ERROR = re.compile(r"\[ONNXRuntimeError\] : (\d+) : \w+ : (.*)", re.DOTALL)
_INVALID_ARGUMENT = "2"


class BadInput(Exception):
    pass


class TritonPythonModel:
    @classmethod
    def auto_complete_config(cls, given: Any) -> Any:
        config = given.as_dict()  # its own methods cannot set a reshape
        onnx_config.refuse_what_is_not_honoured(config)
        if not (config.get("input") and config.get("output")):
            signature = onnx_session.read_signature(Path(triton.get_model_dir()), config)
            onnx_config.complete(config, signature)
        return given

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        onnx_config.refuse_what_is_not_honoured(config)
        on_gpu = args["model_instance_kind"] == "GPU"
        device = int(args["model_instance_device_id"]) if on_gpu else None
        self.session, signature = onnx_session.for_running(
            Path(triton.get_model_dir()), config, device
        )
        onnx_config.check(config, signature)
        self.batched = config["max_batch_size"] > 0
        self.outputs = [output["name"] for output in config["output"]]
        # Triton has no scalars, so they travel as lists of one.
        inputs = signature.inputs | signature.inputs_with_default
        self.scalars = {name for name, each in inputs.items() if each.shape == []}

    def execute(self, requests: list[Any]) -> list[Any]:
        """Triton gives several requests only if they can be joined along a batch axis."""
        try:
            return self.run(requests)
        except Exception as error:  # onnxruntime's errors share no base class
            if len(requests) == 1:
                return [triton.InferenceResponse(error=_as_tritons(error))]
        # Each runs alone, so that no caller fails for another's input, or sees it in an error.
        return [self.execute([request])[0] for request in requests]

    def run(self, requests: list[Any]) -> list[Any]:
        inputs = [{t.name(): self.array(t) for t in request.inputs()} for request in requests]
        asked = [request.requested_output_names() for request in requests]
        wanted = [[name for name in self.outputs if name in each or not each] for each in asked]
        names = list({name: None for each in wanted for name in each})
        arrays = map(np.atleast_1d, self.session.run(names, _joined(inputs)))
        results = dict(zip(names, arrays, strict=True))
        if not self.batched:
            [only] = wanted
            return [_response({name: results[name] for name in only})]
        ends = np.cumsum([len(next(iter(each.values()))) for each in inputs]).tolist()
        for name, array in results.items():
            if array.shape[:1] != (ends[-1],):
                raise RuntimeError(
                    f'output "{name}" has the shape {list(array.shape)} for a batch of {ends[-1]}, '
                    f"so its first axis is no batch axis; {onnx_config.NO_BATCHING}"
                )
        return [
            _response({name: results[name][start:end] for name in own})
            for own, start, end in zip(wanted, [0, *ends], ends, strict=False)
        ]

    def array(self, tensor: Any) -> NDArray[Any]:
        array: NDArray[Any] = tensor.as_numpy()
        if array.dtype == object:
            try:  # onnxruntime would take the repr of bytes
                array = np.frompyfunc(bytes.decode, 1, 1)(array)
            except UnicodeDecodeError:
                problem = "is not UTF-8, as an ONNX string must be; send text"
                raise BadInput(f'input "{tensor.name()}" {problem}') from None
        return array.reshape(()) if tensor.name() in self.scalars else array


def _joined(inputs: list[Arrays]) -> Arrays:
    if len(inputs) == 1:
        return inputs[0]
    names = {name for each in inputs for name in each}
    return {name: np.concatenate([each[name] for each in inputs]) for name in names}


def _response(arrays: Arrays) -> Any:
    encode = np.frompyfunc(str.encode, 1, 1)
    tensors = [triton.Tensor(n, encode(a) if a.dtype == object else a) for n, a in arrays.items()]
    return triton.InferenceResponse(tensors)


def _as_tritons(error: Exception) -> Any:
    """In the words of NVIDIA's backend."""
    found = _ERROR.match(str(error))
    is_callers = isinstance(error, BadInput) or (found and found[1] == _INVALID_ARGUMENT)
    status = triton.TritonError.INVALID_ARG if is_callers else triton.TritonError.INTERNAL
    text = f"onnx runtime error {found[1]}: {found[2]}" if found else str(error)
    return triton.TritonError(text, status)
