"""Shows the config that would switch batching on, for an ONNX model that may allow it."""

import json
from collections.abc import Iterable, Iterator

from gateway.doctor.report import Finding, Result
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import BYTES

_BATCH = 32


def examine_batching(models: Iterable[Model]) -> Iterator[Finding]:
    for model in models:
        specs = [*model.inputs.values(), *model.outputs.values()]
        may_batch = all(spec.dims[:1] == (-1,) for spec in specs) and not model.sequence_slots
        if model.backend == "onnxruntime" and not model.max_batch and may_batch:
            lines = [
                f"if that axis holds separate items, put this in {model.name}/config.pbtxt:",
                *('backend: "onnxruntime"', f"max_batch_size: {_BATCH}", "dynamic_batching {}"),
                *(_line("input", spec) for spec in model.inputs.values()),
                *(_line("output", spec) for spec in model.outputs.values()),
            ]
            found = "off, though every tensor has a free first axis"
            yield Finding(f"batching {model.name}", Result.NOTE, found, "\n".join(lines))


def _line(side: str, spec: TensorSpec) -> str:
    name = json.dumps(spec.name, ensure_ascii=False)
    datatype = "STRING" if spec.datatype == BYTES else spec.datatype
    dims = list(spec.dims[1:]) or "[1], reshape { shape: [] }"
    optional = ", optional: true" * spec.optional
    return f"{side} {{ name: {name}, data_type: TYPE_{datatype}, dims: {dims}{optional} }}"
