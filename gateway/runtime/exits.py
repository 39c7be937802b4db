"""Says in words how a process ended."""

import signal


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = ", most likely because memory ran out" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"
