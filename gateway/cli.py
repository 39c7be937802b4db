"""The `triton-gateway` command."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from gateway.config.settings import Settings
from gateway.config.sources import load_settings
from gateway.demo import demo_repository
from gateway.errors import SetupError
from gateway.supervisor.local_triton import LocalTriton, check_repository, describe_exit
from gateway.telemetry.logs import configure_logs, log


def main() -> NoReturn:
    arguments = sys.argv[1:]
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = _parser().parse_args(arguments[:split])
    # Until a command takes the signals over, they unwind it like Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(options.run(options, arguments[split + 1 :]))
    except SetupError as error:
        sys.exit(f"triton-gateway: {error}")
    except KeyboardInterrupt:
        sys.exit(130 if options.run is _doctor else 0)


def _parser() -> argparse.ArgumentParser:
    listening = argparse.ArgumentParser(add_help=False)
    listening.add_argument("--host", help="address to listen on (127.0.0.1)")
    listening.add_argument("--port", help="port to listen on (8080)")
    listening.add_argument("--workers", help="worker processes (1)")
    listening.add_argument("--config", metavar="FILE.yaml", help="settings file")

    upstream = argparse.ArgumentParser(add_help=False)
    where = upstream.add_mutually_exclusive_group()
    where.add_argument(
        "--triton",
        action="append",
        metavar="HOST:PORT",
        help="Triton's gRPC address; repeat it for replicas (localhost:8001)",
    )
    where.add_argument(
        "--model-repository", metavar="DIR", help="start and supervise a Triton on this folder"
    )

    parser = argparse.ArgumentParser(
        prog="triton-gateway", description="An async REST gateway for NVIDIA Triton."
    )
    parser.add_argument("--version", action="version", version=version("triton-gateway"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, parents, text in (
        ("serve", _serve, [listening, upstream], "run the gateway"),
        ("demo", _demo, [listening], "run the gateway and a Triton on the example models"),
        ("doctor", _doctor, [listening, upstream], "check the set-up, and say how to mend it"),
        ("triton", _triton, [], "run only Triton, in the foreground"),
    ):
        command = commands.add_parser(
            name, parents=parents, help=text, epilog="Arguments after -- go to Triton."
        )
        command.set_defaults(run=run)
    command.add_argument("repository", nargs="?", metavar="DIR", help="default: the examples")
    command.add_argument("--host", default="127.0.0.1", help="address to listen on (127.0.0.1)")
    return parser


def _flags(options: argparse.Namespace) -> dict[str, object]:
    given = {key: getattr(options, key, None) for key in ("host", "port", "workers", "triton")}
    return {key: value for key, value in given.items() if value is not None}


def _settings(options: argparse.Namespace) -> Settings:
    settings, warnings = load_settings(_flags(options), options.config)
    configure_logs(settings.log)
    for warning in warnings:
        log.warning(warning)
    return settings


def _serve(options: argparse.Namespace, for_triton: Sequence[str]) -> int:
    from gateway.server.master import Master

    if options.model_repository is not None:
        check_repository(options.model_repository)
    elif for_triton:
        raise SetupError("arguments after -- go to Triton, so they need --model-repository")
    with Master(_settings(options)) as master:
        master.run(options.model_repository, for_triton)
    return 0


def _demo(options: argparse.Namespace, for_triton: Sequence[str]) -> int:
    from gateway.server.master import Master

    with Master(_settings(options)) as master, demo_repository() as demo:
        invitation = f"\nReady. Try:\n\n  curl {master.url}/infer -d '{demo.example}'\n"
        master.run(demo.repository, for_triton, lambda: print(invitation, flush=True))
    return 0


def _doctor(options: argparse.Namespace, for_triton: Sequence[str]) -> int:
    from gateway.doctor.checks import run_doctor

    return run_doctor(_flags(options), options.config, options.model_repository, for_triton)


def _triton(options: argparse.Namespace, for_triton: Sequence[str]) -> int:
    addresses = [f"--{port}-address={options.host}" for port in ("http", "grpc", "metrics")]
    with contextlib.ExitStack() as stack:
        repository = options.repository or stack.enter_context(demo_repository()).repository
        triton = LocalTriton(repository, [*addresses, *for_triton], capture=False)
        stack.callback(triton.stop, grace=30)
        if code := triton.process.wait():
            raise SetupError(f"Triton {describe_exit(code)}")
    return 0
