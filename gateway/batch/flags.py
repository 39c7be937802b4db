"""The flags of `batch`."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from gateway.errors import SetupError


def batch_flags() -> argparse.ArgumentParser:
    def whole_number(text: str) -> int:
        if not re.fullmatch("[0-9]{1,9}", text):
            raise argparse.ArgumentTypeError("give a whole number of up to 9 digits")
        return int(text)

    def separator(text: str) -> str:
        text = "\t" if text in ("tab", "\\t") else text
        if len(text) != 1 or text in '"\r\n':
            raise argparse.ArgumentTypeError("give one character, such as ';', or the word tab")
        return text

    flags = argparse.ArgumentParser(add_help=False)
    add = flags.add_argument
    add("input", type=Path, metavar="INPUT", help="a .csv, .tsv or .jsonl file, or a folder")
    add("--model", required=True, metavar="NAME", help="a model, or an alias")
    add("--out", required=True, type=Path, metavar="FILE", help="where the answers go")
    add("--url", default="http://localhost:8080", help="the gateway (default: %(default)s)")
    add(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="copy this column to the output; repeat the flag for more",
    )
    add(
        "--timeout-ms",
        type=whole_number,
        default=600_000,
        metavar="MS",
        help="the deadline of each request (default: %(default)s)",
    )
    add = flags.add_argument_group("only if the file's format is not clear").add_argument
    add("--encoding", metavar="NAME", help="for text that is not Unicode, such as cp1252")
    add("--separator", type=separator, metavar="CHARACTER", help="between cells, or the word tab")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    add("--quotes", choices=["csv", "none"], help="none, if they are ordinary characters")
    add("--header", type=whole_number, metavar="LINE", help="the header's line, or 0 for none")
    return flags


def run_batch_command(options: argparse.Namespace, for_triton: Sequence[str]) -> int:
    from gateway.batch.command import run_batch
    from gateway.batch.table import Format

    if for_triton:
        raise SetupError("batch starts no Triton, so it takes no arguments after --")
    if not options.timeout_ms:
        raise SetupError("--timeout-ms must be above 0")
    said = Format(
        options.encoding, options.separator, options.decimal, options.header, options.quotes
    )
    keep = list(dict.fromkeys(options.keep))
    return run_batch(
        options.input, options.model, options.out, options.url, keep, said, options.timeout_ms
    )
