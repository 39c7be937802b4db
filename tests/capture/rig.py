"""Rows for tests without a server, and the two commands as processes."""

import json
import os
import subprocess
import time
from collections import deque

import numpy as np

from gateway.capture.messages import reply_parts, request_parts
from gateway.capture.reader import Filter, Reader
from gateway.capture.schema import Row
from gateway.capture.writer import Writer
from gateway.config.capture import Capture
from gateway.replay.listing import as_line
from gateway.tensors.tensor import Reply, Request, Tensor, raw
from tests.support.servers import COMMAND, MEMORY_CAP, wait_for


def row(id="a", values=(1, 2), **fields):
    x = Tensor("X", "FP32", (len(values),), [raw(np.array(values, np.float32))])
    messages = request_parts(Request([x]), {}), reply_parts(Reply("1", [x]))
    now = time.time()
    usual = id, "", now, "default", "m", "", "1", 200, "ok", "", 2.0, 1.0, 0, "", 0, now
    return Row(*usual, *(b"".join(parts) for _, parts in messages))._replace(**fields)


def write(folder, rows, writer=None, workers=1, **settings):
    writer = writer or Writer()
    writer.write(deque(rows), Capture(dir=folder, **settings), workers)
    return writer


def fail_test(warning):
    raise AssertionError(warning)


def records(folder, warn=fail_test, **wanted):
    """As `requests` prints them."""
    if not folder.exists():
        return []
    with Reader(folder, warn) as reader:
        reader.select(Filter(**wanted))
        return [json.loads(as_line(r)) for r in map(reader.read, reader.places()) if r]


def ids(folder, **wanted):
    return [each["id"] for each in records(folder, **wanted)]


def record_of(folder, request_id):
    (found,) = wait_for(lambda: records(folder, id=request_id))
    return found


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def run(*words, code=0, key="", **options):
    command = ["prlimit", f"--data={MEMORY_CAP}", *COMMAND, *map(str, words)]
    env = {k: v for k, v in os.environ.items() if not k.startswith("GATEWAY_")}
    env |= {"TRITON_GATEWAY_KEY": key, "OPENBLAS_NUM_THREADS": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    done = subprocess.run(command, env=env, text=True, timeout=120, **options)
    printed = f"{done.stdout}{done.stderr}"
    assert done.returncode == code, printed
    assert "Traceback" not in printed, printed
    return done
