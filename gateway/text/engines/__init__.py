"""Each text engine's names and habits. To add one, write its file and list its class here."""

from gateway.tensors.model import Model
from gateway.text.engines.engine import Engine
from gateway.text.engines.trtllm import TensorRtLlm
from gateway.text.engines.trtllm_ensemble import TensorRtLlmEnsemble
from gateway.text.engines.vllm import Vllm

# The last fits every model.
ENGINES: tuple[type[Engine], ...] = Vllm, TensorRtLlm, TensorRtLlmEnsemble

# For probes: the inputs that say how much to write, each with the value that asks for one token.
ONE_TOKEN = dict(engine.one_token for engine in ENGINES)


def engine_of(model: Model) -> Engine:
    return next(engine for engine in ENGINES if engine.fits(model))(model)
