"""Completes a model's config from its ONNX file, and checks the two against each other."""

from typing import Any

from onnx_signature import Signature, Tensor

Config = dict[str, Any]

NO_BATCHING = "take max_batch_size and dynamic_batching out of config.pbtxt"

_TYPES = {"float16": "FP16", "float": "FP32", "double": "FP64", "bool": "BOOL", "string": "STRING"}
_TYPES |= {f"{kind}{n}": f"{kind.upper()}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)}
_USUAL_BATCH = 4  # as in NVIDIA's backend
# Each is a path into the config. A list on the way stands for any of its items.
_NOT_HONOURED = [
    "sequence_batching",
    "batch_input",
    "batch_output",
    "input.allow_ragged_batch",
    "input.is_shape_tensor",
    "input.is_non_linear_format_io",
    "output.is_shape_tensor",
    "output.is_non_linear_format_io",
    "optimization.execution_accelerators.cpu_execution_accelerator",
    "optimization.execution_accelerators.gpu_execution_accelerator",
    "optimization.cuda.graphs",
    "model_transaction_policy.decoupled",
]


class CannotLoad(Exception):
    pass


def not_honoured(field: str) -> CannotLoad:
    return CannotLoad(
        f"the bundled Triton cannot honour {field} for an ONNX model; take it out of config.pbtxt, "
        "or use NVIDIA's image"
    )


def refuse_what_is_not_honoured(config: Config) -> None:
    for field in _NOT_HONOURED:
        if _is_set(config, field.split(".")):
            raise not_honoured(field)


def _is_set(value: Any, path: list[str]) -> bool:
    if isinstance(value, list):
        return any(_is_set(item, path) for item in value)
    if not path or value is None:
        return value is not None and value is not False
    return _is_set(value.get(path[0]), path[1:])


def complete(config: Config, signature: Signature) -> None:
    """A free first axis may hold time steps or candidates, so only the config makes it a batch."""
    if "dynamic_batching" in config and not config.get("max_batch_size"):
        config["max_batch_size"] = _USUAL_BATCH
    batch = config.get("max_batch_size", 0)
    if batch > 1:
        config.setdefault("dynamic_batching", {})
    for side, tensors in ("input", signature.inputs), ("output", signature.outputs):
        if not config.get(side):
            config[side] = [_entry(side, tensor, batch > 0) for tensor in tensors.values()]


def _entry(side: str, tensor: Tensor, batched: bool) -> Config:
    datatype = _datatype(side, tensor)
    if tensor.shape is None and side == "input":
        raise CannotLoad(
            f'the ONNX file gives input "{tensor.name}" no shape; put the inputs in config.pbtxt'
        )
    dims = [-1] if tensor.shape is None else tensor.shape[batched:]
    reshape: Config = {"reshape": {"shape": []}} if batched and not dims else {}
    return {"name": tensor.name, "data_type": datatype, "dims": dims or [1], **reshape}


def check(config: Config, signature: Signature) -> None:
    required, outputs = signature.inputs, signature.outputs
    for tensor in outputs.values():  # NVIDIA's backend refuses even one that is never asked for
        _datatype("output", tensor)
    for side, tensors in ("input", required | signature.inputs_with_default), ("output", outputs):
        for entry in config[side]:
            if entry["name"] not in tensors:
                raise CannotLoad(
                    f'config.pbtxt has the {side} "{entry["name"]}", and the ONNX file has only '
                    f"{', '.join(tensors)}; correct its name"
                )
            _check_entry(side, entry, tensors[entry["name"]], config["max_batch_size"] > 0)
    given = {entry["name"] for entry in config["input"] if not entry.get("optional")}
    if missing := [name for name in required if name not in given]:
        raise CannotLoad(
            f'the ONNX file needs the input "{missing[0]}"; put it in config.pbtxt, and not as '
            "optional"
        )


def _check_entry(side: str, entry: Config, tensor: Tensor, batched: bool) -> None:
    what, datatype, shape = f'{side} "{tensor.name}"', _datatype(side, tensor), tensor.shape
    if entry["data_type"] != datatype:
        raise CannotLoad(
            f"{what} has data_type {entry['data_type']}, and is {datatype} in the ONNX file; "
            "correct config.pbtxt"
        )
    if shape is None:
        return
    if batched and shape[:1] != [-1]:
        raise CannotLoad(
            f"max_batch_size needs a free first axis, and {what} is {shape} in the ONNX file; "
            f"{NO_BATCHING}, or export the model with dynamic_axes or dynamic_shapes"
        )
    dims = [int(n) for n in (entry["reshape"]["shape"] if "reshape" in entry else entry["dims"])]
    own = shape[batched:] if shape else [1]
    if len(dims) != len(own) or any(o not in (-1, d) for d, o in zip(dims, own, strict=True)):
        right = own if own else "[1] with reshape { shape: [] }"
        raise CannotLoad(
            f"{what} has dims {dims}, and is {shape} in the ONNX file; write dims: {right}"
            + ", since max_batch_size adds the first axis" * batched
        )


def _datatype(side: str, tensor: Tensor) -> str:
    kind = tensor.type.removeprefix("tensor(").removesuffix(")")
    if kind in _TYPES:
        return f"TYPE_{_TYPES[kind]}"
    if tensor.type.startswith("seq(map("):
        fix = 'export it again without ZipMap: to_onnx(model, X, options={"zipmap": False})'
    elif tensor.type.startswith("tensor("):
        fix = "export it again with a cast to or from float32 at that end"
    else:
        fix = "export it again with only tensors as inputs and outputs"
    raise CannotLoad(f'{side} "{tensor.name}" is {tensor.type}, which Triton cannot carry; {fix}')
