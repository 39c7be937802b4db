"""The two commands' flags and help. What is slow to import waits until one of them runs."""

import argparse
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from gateway.config.sources import SettingsSource
from gateway.errors import SetupError
from gateway.replay import since

_TIMEOUT_MS = 600_000


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def add_command(name: str, summary: str, text: str, *examples: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=text,
            epilog="examples:" + "".join(f"\n  triton-gateway {name} {rest}" for rest in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(run=_run, command=name)
        _add_filters(command)
        return command

    add_command(
        "requests",
        "print captured requests",
        "Print captured requests with their answers, as JSON lines, the oldest first.",
        "--dir capture --id 4bf92f3577b34da6",
        "--config gateway.yaml --model embed --since 2h",
    )
    replay = add_command(
        "replay",
        "run captured requests again, and compare the answers",
        "Run captured requests again at low priority, and compare the answers. Exit with\n"
        "0 if they agree, and with 1 if not, or if nothing could be compared. The key\n"
        "comes from TRITON_GATEWAY_KEY.",
        "--dir capture --model embed --to embed:2 --cosine 0.99",
        "--config gateway.yaml --id 4bf92f3577b34da6 --to detector",
    )
    add = replay.add_argument
    add("--to", required=True, type=_text, metavar="MODEL[:VERSION]", help="a model, or an alias")
    add("--url", default="http://localhost:8080", help="the gateway (default: %(default)s)")
    add("--force", action="store_true", help="go on although the model has retry: false")
    help = "the deadline of each request (default: %(default)s)"
    add("--timeout-ms", type=int, default=_TIMEOUT_MS, metavar="MS", help=help)
    add = replay.add_mutually_exclusive_group().add_argument
    help = "how far each float may differ (the default rule, with 0.0001)"
    add("--tolerance", type=float, metavar="X", help=help)
    add("--cosine", type=float, metavar="X", help="the least cosine of each row, such as 0.99")
    add("--top", type=int, metavar="K", help="the K highest scores must be at the same places")


def _add_filters(command: argparse.ArgumentParser) -> None:
    add = command.add_mutually_exclusive_group().add_argument
    add("--dir", type=Path, help="the folder of the captured requests")
    add("--config", metavar="FILE.yaml", help="the gateway's settings, which name that folder")
    add = command.add_argument
    add("--id", type=_text, help="a request's X-Request-Id, or the id in its body or reply")
    add("--model", type=_text, metavar="NAME", help="the model that ran, or the alias")
    add("--tenant", type=_text, metavar="NAME", help="the caller's tenant")
    add("--since", type=_since, metavar="TIME", help=since.HELP)


def _text(given: str) -> str:
    """An unset shell variable must not select everything."""
    if not given.strip():
        raise argparse.ArgumentTypeError("it is empty; give a value, or leave the flag out")
    return given.strip().encode(errors="replace").decode()


def _since(given: str) -> float:
    try:
        return since.read_since(given, datetime.now())
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _run(options: argparse.Namespace, for_triton: Sequence[str]) -> int:
    if for_triton:
        raise SetupError(f"{options.command} starts no Triton, so it takes no arguments after --")
    try:
        return _run_in(options.dir or _configured_folder(options.config), options)
    except KeyboardInterrupt:
        return 130


def _configured_folder(config: str | None) -> Path:
    source = SettingsSource({}, config)
    if not (folder := source.load()[0].capture.dir):
        cause = f"{source.path} sets no capture.dir" if source.path else "no folder is named"
        raise SetupError(f"{cause}; give --dir, or the gateway's settings as --config")
    return folder


def _run_in(folder: Path, options: argparse.Namespace) -> int:
    from gateway.capture.reader import Filter

    wanted = Filter(options.id, options.model, options.tenant, options.since)
    if options.command == "requests":
        from gateway.replay.listing import print_requests

        return print_requests(folder, wanted)

    from gateway.replay.command import run_replay
    from gateway.tensors.compare import Rule

    rule = Rule()
    for kind in ("tolerance", "cosine", "top"):
        if (value := getattr(options, kind)) is not None:
            try:
                rule = Rule(kind, value)
            except ValueError as error:
                raise SetupError(f"--{kind}: {error}") from None
    if not 0 < options.timeout_ms < 10**9:
        raise SetupError("--timeout-ms must be above 0, with up to 9 digits")
    return run_replay(
        folder, wanted, options.to, rule, options.url, options.timeout_ms, options.force
    )
