"""What the gateway holds while idle, and how much of that is allowed at the end."""

import contextlib
import re
import time
from pathlib import Path

import psutil

from benchmarks.measure import MIB
from tests.support.client import open_request
from tests.tenants.teams import as_tenant

_EMPTY_WHEN_IDLE = (
    "inflight_requests",
    "queued_requests",
    "queued_bytes",
    "shm_used_bytes",
    "shm_reserved_bytes",
)
_SPARE_DESCRIPTORS = 4  # for scrapes and reconnections in progress
_SPARE_MIB = 64  # the allocator keeps some memory after a burst


def mapped_regions(process):
    maps = Path(f"/proc/{process.pid}/maps").read_text()
    return set(re.findall(r"/dev/shm/triton-gateway-\S+", maps))


def idle_usage(gateway, tritons, faults):
    workers = gateway.workers()
    found = {f"gateway_{name}": gateway.metric(name) for name in _EMPTY_WHEN_IDLE}
    found["regions registered in Triton"] = sum(len(triton.regions()) for triton in tritons)
    found["regions mapped by workers"] = sum(len(mapped_regions(worker)) for worker in workers)
    found["files of killed workers in /dev/shm"] = sum(
        Path(name).exists() for name in faults.regions_of_killed
    )
    found["gateway_event_loop_tasks"] = gateway.metric("event_loop_tasks")
    for name, process in (
        ("master", psutil.Process(gateway.process.pid)),
        ("worker", faults.never_killed),
        ("coordinator", gateway.coordinator()),
    ):
        memory = process.memory_info()
        found[f"descriptors, {name}"] = process.num_fds()
        found[f"private MiB, {name}"] = round((memory.rss - memory.shared) / MIB)
    return found


def allowance(name, warm):
    if name.startswith("descriptors"):
        return warm + _SPARE_DESCRIPTORS
    if name.startswith("private MiB"):
        return warm + _SPARE_MIB
    return warm if name == "gateway_event_loop_tasks" else 0


def lowest(read, seconds, enough=lambda _: False):
    """Each figure's minimum over `seconds`, because probes and scrapes raise it briefly."""
    give_up_at, least = time.monotonic() + seconds, read()
    while not enough(least) and time.monotonic() < give_up_at:
        time.sleep(0.3)
        least = {name: min(value, least[name]) for name, value in read().items()}
    return least


def usable_permits(gateway, tritons, model, expected):
    """How many requests reach a hung model at once. A leaked permit lowers the number."""
    body = {"model": model, "inputs": {"X": [1]}}
    key = f"Authorization: {as_tenant('batch')['Authorization']}\r\n"
    with contextlib.ExitStack() as undo:
        for triton in tritons:
            triton.control(model).set("hang")
            undo.callback(triton.control(model).clear, "hang")
        for _ in range(8 * expected):
            undo.enter_context(open_request(gateway.port, body, headers=key))
        time.sleep(3)  # long enough to also notice if too many get through
        return gateway.metric("inflight_requests", model=model)
