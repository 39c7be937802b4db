"""Runs Triton, and exits with 1 when the gateway reports it hung.

Compose restarts a container that exits, but not one that is unhealthy. This file is mounted
into NVIDIA's image too, so it uses the standard library alone.
"""

import argparse
import contextlib
import glob
import http.client
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request

INTERVAL = 2.0
# Two 503s in a row are needed, because the first may be about the Triton that ran before this one.
FAILURE_THRESHOLD = 2


def wants_restart(url: str) -> bool:
    """Only an explicit 503 counts: a gateway that is down says nothing about Triton."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(url, timeout=INTERVAL).close()
    except urllib.error.HTTPError as reply:
        return reply.code == 503
    except (OSError, http.client.HTTPException):
        pass
    return False


def with_flag_if_known(command: list[str], flag: str) -> list[str]:
    """Adds it if Triton's help names it, and the command does not."""
    name = flag.partition("=")[0]
    if any(word.startswith(name) for word in command):
        return command
    usage = subprocess.run([command[0], "--help"], capture_output=True)
    return [*command, flag] if name.encode() in usage.stdout + usage.stderr else command


def watch(triton: "subprocess.Popen[bytes]", url: str) -> int:
    failures = 0
    while failures < FAILURE_THRESHOLD:
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = triton.wait(INTERVAL)
            return code if code >= 0 else 128 - code
        failures = failures + 1 if wants_restart(url) else 0
    print(f"watchdog: {url} answers 503; killing Triton", file=sys.stderr)
    return 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leftovers", metavar="GLOB", help="files of a killed run, to remove")
    parser.add_argument("--if-known", metavar="FLAG", help="a flag that only some Tritons take")
    parser.add_argument("url", help="the gateway's /health/triton")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the command that runs Triton")
    options = parser.parse_args()
    for path in glob.glob(options.leftovers or ""):
        os.unlink(path)
    if options.if_known:
        options.command = with_flag_if_known(options.command, options.if_known)
    triton = subprocess.Popen(options.command, start_new_session=True)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: triton.send_signal(received))
    try:
        return watch(triton, options.url)
    finally:
        # SIGKILL, because a Triton with a hung model takes a minute to obey SIGTERM.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(triton.pid, signal.SIGKILL)
        triton.wait()


if __name__ == "__main__":
    sys.exit(main())
