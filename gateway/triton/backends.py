"""Whether Triton joins the rows of a model's requests, so that the model cannot tell them apart."""

from typing import Any

from gateway.tensors.model import Model

# These copy all the requests of a batch into one tensor before the model sees them.
_JOINING = ("onnxruntime", "tensorrt", "pytorch", "tensorflow", "openvino", "fil")


def why_apart(config: Any) -> str:
    """Empty if Triton joins them."""
    if config.HasField("ensemble_scheduling"):
        return "the config of one of its steps cannot be read"  # replaced once all have been
    # The bundled Triton's ONNX backend is written in Python, and joins rows as NVIDIA's does.
    in_python = config.runtime.endswith(".py") and config.backend != "onnxruntime"
    if config.backend == "python" or in_python:
        return "a Python model sees requests apart"
    if config.backend not in _JOINING:
        return "its backend may see requests apart"
    # Triton accepts that field without a batch axis, and such a model can be an ensemble's step.
    if not (config.max_batch_size and config.HasField("dynamic_batching")):
        return "it has no dynamic batching"
    if config.batch_input or config.batch_output or any(i.allow_ragged_batch for i in config.input):
        return "it takes ragged batches"
    if "TRITON_BATCH_STRATEGY_PATH" in config.parameters:
        return "it has a batching strategy of its own"
    return ""


def why_step_is_apart(step: Model, ensemble: Model) -> str:
    where = "" if step.key == ensemble.key else f'in its step "{step.name}", '
    return where + step.sees_requests_apart
