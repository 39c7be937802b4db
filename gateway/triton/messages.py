"""Every text of Triton's that the gateway matches.

Releases word their messages differently, so this is the file to check against a new one. A model
may give its own errors any gRPC status, which is why the status alone is not enough.
"""

import re

# Errors of an inference. Match them against the start of `own_words`: further on, a caller's input
# may stand. A model can still write any of them, so confirm.py checks each before it has an effect.
CALLERS_MISTAKE = re.compile(  # needed inside a stream, where an error has no status
    r"unexpected shape|unexpected inference (in|out)put|expected (\d+|number of) inputs"
    r"|invalid value type|inference input '.*?' data-type is|inference request batch-size must be"
    r"|inference request (to|for) .*? must specify|[\w ]*correlation ID"
)
# Those of the above that may only show that the model's config has changed.
CONFIG_MISMATCH = re.compile(
    r"unexpected (shape for|inference) (in|out)put|inference input '"
    r"|inference request batch-size must be|expected (\d+|number of) inputs"
)
DECOUPLED = re.compile("ModelInfer RPC doesn't support models with decoupled")
SEQUENCE_NOT_STARTED = re.compile(
    r"inference request for sequence (?P<id>.*) to model '(?P<model>[^']*)' "
    r"must specify the START flag( on the first request of the sequence)?$"
)
PROCESS_GONE = re.compile(
    r"(Failed to process the request\(s\)( for model (instance )?'[^']*')?, message: )?"
    r"Stub process ('[^']*' )?is not healthy\.?$"
)
QUEUE_REFUSED = re.compile("(Exceeds maximum queue size|Request timeout expired)$")
STOPPING = re.compile("Server (is stopping|not ready|exiting)")
NOT_ACCEPTED = re.compile("GRPC server is shutting down and has stopped accepting")  # since 2.58
OUTPUT_TOO_LARGE = re.compile(
    r"shared memory size specified with the request .*?\((?P<room>\d+) bytes\) should be at least"
)
BAD_INPUT = re.compile("onnx runtime error 2:")  # its INVALID_ARGUMENT, which Triton calls INTERNAL
# After one of these, CUDA fails every call of that process. They may stand anywhere in the text.
STICKY_FAULT = re.compile(
    r"device-side assert|illegal (memory access|instruction)|misaligned address|launch failure"
    r"|(CUBLAS|CUDNN)_STATUS_EXECUTION_FAILED"
    r"|cudaError(Assert|Illegal|LaunchFailure)|CUDA (failure|error) (700|71[04-9])\b",
    re.IGNORECASE,
)

_IN_A_STEP = re.compile("(in ensemble '[^']*', )*")
_EXCEPTION = re.compile(
    r"Failed to process the request\(s\) for model (instance )?'(?P<model>[^']*?)(_\d+)?_\d+', "
)


def own_words(text: str, request_id: str | None) -> tuple[str, bool]:
    """The error without what Triton puts before it, and whether an ensemble's step gave it."""
    text = text.replace(f"[request id: {request_id or '<id_unknown>'}] ", "")
    words = _IN_A_STEP.sub("", text, count=1)
    return words, words != text


def is_exception_in(text: str, models: list[str]) -> bool:
    """Whether one of these Python models has raised. Triton counts that as a failure."""
    match = _EXCEPTION.match(_IN_A_STEP.sub("", text, count=1))
    return bool(match and match["model"] in models)


def models_that_raised(text: str) -> set[str]:
    """Also those that were called from the code of the model that gave this error."""
    return {match["model"] for match in _EXCEPTION.finditer(text)}


def names_unknown_model(text: str, model: str) -> bool:
    return text.startswith(f"Request for unknown model: '{model}'")


def names_unknown_region(text: str, region: str) -> bool:
    return "Unable to find" in text and region in text


# Text that Triton adds around a model's error. Callers do not see it.
WRAPPING = re.compile(
    r"\[request id: .*?\] "
    r"|Failed to process the request\(s\) for model (instance )?'.*?', message: "
)
TRACEBACK = re.compile(r"\n+At:\n.*|Traceback \(most recent call last\):(\n [^\n]*)*", re.DOTALL)

# Errors of any call, under --grpc-restricted-protocol.
RESTRICTED = re.compile(
    r"^This protocol is restricted, expecting header '(?P<header>[!-&(-~]{0,200})'"
)

# Errors of other calls.
MODEL_NOT_LOADED = re.compile(r"unknown model|is not available|\d+ identifiers of model")
# ModelStatistics fails with this if a model is unloaded during the call.
ABOUT_A_MODEL = re.compile("model")
# Under --model-namespacing, ModelStatistics for all models always fails with this.
NAMESPACED = re.compile(r"unknown model: '[^']*::")
SHM_DISABLED = re.compile("allow-client-shm|disabled|restricted|not supported", re.IGNORECASE)
NO_LOAD_FAILURE = ("", "unloaded")  # the reasons in the repository index that are not errors

# Errors of a load or an unload.
CONTROL_OFF = re.compile("explicit model load / unload is not allowed")
UNREADABLE_MODEL = re.compile("failed to poll from model repository")
NO_MODEL = re.compile(f"{UNREADABLE_MODEL.pattern}|at least one version must be available")
OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|MemoryError|bad_alloc|allocate", re.I)

# gRPC's own words for a server whose kernel accepts a connection, and which then says nothing.
NO_HANDSHAKE = re.compile(r"timed out before receiving SETTINGS frame")
# gRPC's own words for a connection that broke.
BROKEN_CONNECTION = re.compile(
    r"Socket closed|Connection (reset|refused|timed out)|Broken pipe|(recv|send)msg|GOAWAY"
    r"|failed to connect|Cancelling all calls|End of TCP stream|ping timeout|keepalive"
    r"|[Ee]ndpoint (closing|shutdown)|Channel is closed|transport closed|^CANCELLED$"
)
# "Internal error from Core" can come in place of a status when Triton is killed during a stream.
# The last two are Envoy's, when it stands between the gateway and Triton.
BROKEN_STREAM = re.compile(
    "^(Stream removed|Received RST_STREAM|Internal error from Core"
    "|upstream connect error|no healthy upstream)"
)

# Lines in the log of a supervised Triton.
LOG_OF_LOADER = re.compile(r"[^\]]* model_(lifecycle|repository_manager)\.cc:\d+\] ")
LOG_LOADING = re.compile(r"loading: (?P<model>[^':]+)")
LOG_LOADED = re.compile(r"successfully loaded '(?P<model>[^':]+)")
LOG_LOAD_FAILURE = re.compile(
    r"(?:failed to load|failed to load model|Poll failed for model directory) "
    r"'(?P<model>[^']+)'(?: version \d+)?: (?P<why>.*?)\"?$"
)
# After this line, Triton 2.51 waits for the model's process for ever.
LOG_NO_MODEL_FILE = re.compile(
    r"Failed to preinitialize Python stub: "
    r"(?P<why>Python model file not found in '.*/(?P<model>[^/]+)/\d+/[^/]+')"
)
# The line comes before the load's failure. These are the first bytes of each byte-order mark.
LOG_BYTE_ORDER_MARK = re.compile(r"ModelConfig: 1:1: Interpreting non ascii codepoint (239|25[45])")
UNREADABLE_CONFIG = "failed to read text proto"
LOG_ROUTINE = re.compile(r"CUDA|Cuda|NVML|DCGM|pinned|^(I\d{4} .*\.cc:|\+-|\| )")
LOG_NO_CAUSE = re.compile(r"^I\d{4} .*\.cc:|NVML|DCGM")  # the last two are only GPU metrics
LOG_USAGE_BEGINS = "Usage: tritonserver [options]"
LOG_USAGE = re.compile(r"Usage: |\s|.*:$")  # flags, their help and the headings over them
LOG_WARNING = re.compile(r"^[EWF]\d{4} ")
