"""Serves the bundled Triton core through NVIDIA's 2.73 front ends, with a few of Triton's flags."""

import argparse
import os
import re
import signal
import sys
from pathlib import Path

TOOLS = Path(os.environ["NEWER_TRITON"])


def read_flags():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model-repository", required=True)
    parser.add_argument("--backend-config", action="append", default=[])
    parser.add_argument("--model-namespacing", choices=["true"])
    # Triton's binary makes the pattern ignore case.
    parser.add_argument("--http-header-forward-pattern", type="(?i){}".format)
    parser.add_argument("--allow-metrics", choices=["false"])
    parser.add_argument("--metrics-address")
    for kind in ("http", "grpc"):
        parser.add_argument(f"--{kind}-address", default="127.0.0.1")
        parser.add_argument(f"--{kind}-port", type=int)
    return parser.parse_args()


def serve(flags):
    sys.path.insert(0, str(TOOLS / "wheels"))
    sys.setdlopenflags(os.RTLD_LAZY)  # the older core lacks a function that is never called
    import tritonserver
    from tritonfrontend import KServeGrpc, KServeHttp

    backends = {}
    for entry in flags.backend_config:
        backend, name, value = re.split("[,=]", entry, maxsplit=2)
        backends.setdefault(backend, {})[name] = value
    core = tritonserver.Server(
        model_repository=flags.model_repository,
        backend_directory=str(TOOLS / "backends"),
        backend_configuration=backends,
        model_namespacing=bool(flags.model_namespacing),
        metrics=False,
        log_info=True,
    ).start()
    grpc = KServeGrpc.Options(address=flags.grpc_address, port=flags.grpc_port)
    http = KServeHttp.Options(
        address=flags.http_address,
        port=flags.http_port,
        header_forward_pattern=flags.http_header_forward_pattern or "",
    )
    with KServeGrpc(core, grpc), KServeHttp(core, http):
        signal.pause()


if __name__ == "__main__":
    serve(read_flags())
