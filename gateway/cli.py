"""The `triton-gateway` command."""

import argparse
import contextlib
import re
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from gateway.batch.flags import batch_flags, run_batch_command
from gateway.config.settings import Settings
from gateway.config.sources import SettingsSource
from gateway.demo import demo_repository
from gateway.demo.grpc_port import DemoGrpcPort
from gateway.errors import SetupError
from gateway.replay.flags import add_commands
from gateway.runtime.exits import describe_exit
from gateway.supervisor.local_triton import LocalTriton, check_repository
from gateway.telemetry.log_writer import LogWriter
from gateway.telemetry.logs import configure_logs, log, unblocked_stderr
from gateway.tenants.keys_command import keys_flags, run_keys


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
        sys.exit(130 if options.run in (_doctor, run_batch_command, run_keys) else 0)


def _parser() -> argparse.ArgumentParser:
    host_help = "the address to listen on (default: 127.0.0.1)"
    config = argparse.ArgumentParser(add_help=False)
    config.add_argument(
        "--config",
        metavar="FILE.yaml",
        help="a file of settings; flags and GATEWAY_* variables override it",
    )
    listening = argparse.ArgumentParser(add_help=False, parents=[config])
    listening.add_argument("--host", help=host_help)
    listening.add_argument("--port", help="the port to listen on (default: 8080)")
    listening.add_argument("--grpc-port", help="also serve Triton's gRPC API, on this port")
    listening.add_argument("--workers", help="the number of worker processes (default: 1)")

    upstream = argparse.ArgumentParser(add_help=False)
    where = upstream.add_mutually_exclusive_group()
    where.add_argument(
        "--triton",
        action="append",
        metavar="HOST:PORT",
        help="the gRPC address of a running Triton; repeat the flag for replicas "
        "(default: localhost:8001)",
    )
    where.add_argument(
        "--model-repository",
        metavar="DIR",
        help="start a Triton on this folder, which has one subfolder for each model",
    )

    strict = argparse.ArgumentParser(add_help=False)
    strict.add_argument(
        "--strict", action="store_true", help="also exit with 1 if a model could not be verified"
    )

    parser = argparse.ArgumentParser(
        prog="triton-gateway",
        description="An async REST gateway for NVIDIA Triton.",
        epilog="To try it, run `triton-gateway demo`.\n"
        "For a command's flags and examples, run `triton-gateway COMMAND --help`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("triton-gateway"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, parents, summary, description, examples in (
        (
            "serve",
            _serve,
            [listening, upstream],
            "run the gateway",
            "Run the gateway in front of a Triton that is already running.\n\n"
            "With --model-repository, the gateway starts Triton itself, and restarts it\n"
            "if it dies or hangs. Arguments after -- then go to Triton.",
            [
                "--triton triton-host:8001",
                "--model-repository models",
                "--model-repository models -- --exit-on-error=false",
            ],
        ),
        (
            "demo",
            _demo,
            [listening],
            "run the gateway and a Triton with the example models",
            "Run the gateway and a Triton with the example models, and print a request\n"
            "to try. The first run downloads a 90 MB model.\n\n"
            "Arguments after -- go to Triton. The second example adds your own models.",
            ["--port 9000", "-- --model-repository=models"],
        ),
        (
            "doctor",
            _doctor,
            [listening, upstream, strict],
            "check the set-up, and say how to fix each problem",
            "Check the settings, each Triton, each model and shared memory. Each check\n"
            "has passed, could not verify, or has failed. Print a fix for each fault,\n"
            "and exit with 1 if any check has failed.\n\n"
            "Give the same flags as for `serve`. With --model-repository, a Triton runs\n"
            "during the check, and arguments after -- go to it.",
            ["--triton triton-host:8001 --config gateway.yaml", "--model-repository models"],
        ),
        (
            "check",
            _check,
            [config],
            "validate a config file, with no Triton",
            "Validate a config file and the files that it names, such as keys files.\n"
            "Exit with 1 if the gateway would not start with it. No Triton is needed.",
            ["--config gateway.yaml"],
        ),
        (
            "keys",
            run_keys,
            [keys_flags()],
            "make a key, and add its hash to a keys file",
            "Make a key, add its hash to a keys file, and print the key. It is stored\n"
            "nowhere else. A running gateway admits it within a second.",
            ["new --file search.keys --expires 30d"],
        ),
        (
            "batch",
            run_batch_command,
            [batch_flags()],
            "score a file through a running gateway",
            "Run each row of a .csv or .jsonl file, or each file of a folder, and write\n"
            "JSON lines in the same order. Run again, it goes on where it stopped. Exit\n"
            "with 1 if a row failed. The key comes from TRITON_GATEWAY_KEY.",
            [
                "texts.csv --model embed --keep id --out vectors.jsonl",
                "photos --model image_summary --out summaries.jsonl",
            ],
        ),
        (
            "triton",
            _triton,
            [],
            "run only Triton, in the foreground",
            "Run only Triton, in the foreground. This is the `tritonserver` on PATH if\n"
            "there is one, and otherwise the bundled Triton for CPUs. Its default ports\n"
            "are 8000 (HTTP), 8001 (gRPC) and 8002 (metrics).\n\n"
            "Arguments after -- go to Triton.",
            ["models", "models -- --grpc-port=9001"],
        ),
    ):
        command = commands.add_parser(
            name,
            parents=parents,
            help=summary,
            description=description,
            epilog="examples:" + "".join(f"\n  triton-gateway {name} {rest}" for rest in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(run=run)
    command.add_argument(
        "repository",
        nargs="?",
        metavar="DIR",
        help="a folder with one subfolder for each model (default: the example models)",
    )
    command.add_argument("--host", default="127.0.0.1", help=host_help)
    add_commands(commands)
    return parser


def _flags(options: argparse.Namespace) -> dict[str, object]:
    names = ("host", "port", "grpc_port", "workers", "triton")
    given = {key: getattr(options, key, None) for key in names}
    return {key: value for key, value in given.items() if value is not None}


def _settings(source: SettingsSource) -> Settings:
    settings, warnings = source.load()
    sys.stderr = unblocked_stderr()  # for warnings, tracebacks and the last error too
    configure_logs(settings.log)
    for warning in warnings:
        log.warning(warning)
    return settings


def _keep_restricted(settings: Settings, for_triton: Sequence[str]) -> None:
    """The gateway calls Triton's gRPC port, so it would open what only the HTTP port restricts."""
    from gateway.triton.restrictions import Protocol

    named: dict[str, set[str]] = {"http": set(), "grpc": set()}
    # Triton also takes the start of a flag's name for the flag.
    for port, groups in re.findall(r"--(http|grpc)-r[\w-]*[= ]([^:]*):", " ".join(for_triton)):
        named[port].update(groups.lower().split(","))
    opened = ",".join(each for each in Protocol if each in named["http"] - named["grpc"])
    if opened and not settings.needs_keys:
        raise SetupError(
            f"--http-restricted-api closes {opened} only on Triton's HTTP port, and the gateway "
            "would open that to anyone; set auth.api_keys_file, or also give Triton "
            f"--grpc-restricted-protocol={opened}:KEY=SECRET and set triton_metadata"
        )


def _serve(options: argparse.Namespace, for_triton: Sequence[str]) -> int:
    from gateway.server.master import Master

    if options.model_repository is not None:
        check_repository(options.model_repository)
    elif for_triton:
        raise SetupError("arguments after -- go to Triton, so they need --model-repository")
    source = SettingsSource(_flags(options), options.config)
    _keep_restricted(settings := _settings(source), for_triton)
    with Master(settings, source) as master:
        master.run(options.model_repository, for_triton)
    return 0


def _demo(options: argparse.Namespace, for_triton: Sequence[str]) -> int:
    from gateway.server.master import Master

    source = SettingsSource(_flags(options), options.config)
    source.adjustments.append(grpc_port := DemoGrpcPort())
    _keep_restricted(settings := _settings(source), for_triton)
    with (
        contextlib.closing(grpc_port),
        Master(settings, source) as master,
        demo_repository() as demo,
    ):
        master.adjust(demo.with_defaults)
        key = ' -H "Authorization: Bearer $KEY"' * settings.needs_keys
        banner = f"\nReady. Try:\n\n  curl {master.url}/infer{key} -d '{demo.example}'\n"
        banner += f"\nThe status page is at {'http://' * ('://' not in master.url)}{master.url}\n"
        if master.grpc_address:
            banner += f"\nTriton's gRPC clients can connect to {master.grpc_address}.\n"
        stdout = LogWriter(1)  # it may be the same full pipe as the log
        master.run(demo.repository, for_triton, lambda: stdout.write(f"{banner}\n".encode()))
    return 0


def _doctor(options: argparse.Namespace, for_triton: Sequence[str]) -> int:
    from gateway.doctor.checks import run_doctor

    return run_doctor(
        _flags(options), options.config, options.model_repository, for_triton, options.strict
    )


def _check(options: argparse.Namespace, _: Sequence[str]) -> int:
    from gateway.server.preflight import check_files

    source = SettingsSource({}, options.config)
    if not source.path:
        raise SetupError("name the file to check with --config")
    settings, warnings = source.load()
    for warning in (*warnings, *check_files(settings)):
        print(f"warning: {warning}", file=sys.stderr)
    print(f"{source.path} is valid")
    return 0


def _triton(options: argparse.Namespace, for_triton: Sequence[str]) -> int:
    addresses = [f"--{port}-address={options.host}" for port in ("http", "grpc", "metrics")]
    with contextlib.ExitStack() as stack:
        repository = options.repository or stack.enter_context(demo_repository()).repository
        triton = LocalTriton(repository, [*addresses, *for_triton], capture=False)
        stack.callback(triton.stop, grace=30)
        if code := triton.process.wait():
            raise SetupError(f"Triton {describe_exit(code)}")
    return 0
