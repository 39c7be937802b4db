"""Every text of Triton's that the gateway matches.

Releases word their messages differently, so this is the file to check against a new one. A model
may give its own errors any gRPC status, which is why the status alone is not enough.
"""

import re

# Errors of an inference.
CALLERS_MISTAKE = re.compile(  # needed inside a stream, where an error has no status
    r"unexpected shape|batch-size must be|must specify (the START|a non-zero)|invalid value type"
    r"|unexpected inference (in|out)put|expected \d+ inputs|correlation ID"
)
SEQUENCE_NOT_STARTED = re.compile("must specify the START flag")
PROCESS_GONE = re.compile(r"Stub process '.*?' is not healthy")
QUEUE_REFUSED = re.compile("Exceeds maximum queue size|Request timeout expired")
STOPPING = re.compile("Server (is stopping|not ready|exiting)")
IN_A_STEP = re.compile("in ensemble")
OUTPUT_TOO_LARGE = re.compile("should be at least")  # an output did not fit in shared memory


def names_unknown_model(text: str, model: str) -> bool:
    return f"Request for unknown model: '{model}'" in text


def names_unknown_region(text: str, region: str) -> bool:
    return "Unable to find" in text and region in text


# Text that Triton adds around a model's error. Callers do not see it.
WRAPPING = re.compile(
    r"\[request id: .*?\] "
    r"|Failed to process the request\(s\) for model (instance )?'.*?', message: "
)
TRACEBACK = re.compile(r"\n+At:\n.*|Traceback \(most recent call last\):(\n [^\n]*)*", re.DOTALL)

# Errors of other calls.
MODEL_NOT_LOADED = re.compile("unknown model|is not available")
# ModelStatistics fails with this if a model is unloaded during the call.
ABOUT_A_MODEL = re.compile("model")
SHM_DISABLED = re.compile("allow-client-shm|disabled|restricted", re.IGNORECASE)
NO_LOAD_FAILURE = ("", "unloaded")  # the reasons in the repository index that are not errors

# gRPC's own words for a connection that broke.
BROKEN_CONNECTION = re.compile(
    r"Socket closed|Connection (reset|refused|timed out)|Broken pipe|(recv|send)msg|GOAWAY"
    r"|failed to connect|Cancelling all calls|End of TCP stream|ping timeout|keepalive"
    r"|[Ee]ndpoint (closing|shutdown)|Channel is closed|transport closed|^CANCELLED$"
)
# "Internal error from Core" can come in place of a status when Triton is killed during a stream.
BROKEN_STREAM = re.compile(r"^(Stream removed|Received RST_STREAM|Internal error from Core)")

# Lines in the log of a supervised Triton.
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
LOG_ROUTINE = re.compile(r"CUDA|Cuda|NVML|DCGM|pinned|^(I\d{4} .*\.cc:|\+-|\| )")
LOG_WARNING = re.compile(r"^[EWF]\d{4} ")
