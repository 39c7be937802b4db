"""The tensors at both ends of an ONNX file."""

import functools
from pathlib import Path
from typing import Any, NamedTuple


class Tensor(NamedTuple):
    name: str
    type: str  # such as tensor(float)
    shape: list[int] | None  # -1 is a free axis. None if the file does not give the rank


class Signature:
    def __init__(self, session: Any, file: Path) -> None:
        self._file = file
        self.inputs = self._tensors(session.get_inputs())
        self.inputs_with_default = self._tensors(session.get_overridable_initializers())
        self.outputs = self._tensors(session.get_outputs())

    def _tensors(self, found: list[Any]) -> dict[str, Tensor]:
        return {each.name: Tensor(each.name, each.type, self._shape(each)) for each in found}

    def _shape(self, tensor: Any) -> list[int] | None:
        """onnxruntime shows a scalar and a tensor of unknown rank alike."""
        if not (tensor.shape or tensor.name in self._with_rank):
            return None
        return [length if isinstance(length, int) and length > 0 else -1 for length in tensor.shape]

    @functools.cached_property
    def _with_rank(self) -> set[str]:
        import onnx  # few models need it, and it reads the whole file again

        graph = onnx.load(self._file, "protobuf", load_external_data=False).graph
        ends = [*graph.input, *graph.output]
        return {each.name for each in ends if each.type.tensor_type.HasField("shape")}
