"""Runs h2load against several gRPC ports in alternating rounds."""

import re
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import cpu_seconds
from benchmarks.servers import program
from tests.support.grpc_calls import SERVICE, Port
from tests.support.servers import Server, free_port


class PassThrough(Server):
    def __init__(self, folder, triton):
        self.address = f"127.0.0.1:{free_port()}"
        script = Path(__file__).with_name("pass_through.py")
        super().__init__(folder, [sys.executable, script, self.address, triton.address])

    def start(self):
        self.launch().wait_until(lambda: "listening" in self.log())
        return self


@dataclass
class Round:
    rate: float
    own_cpu_ms: float
    triton_cpu_ms: float


def alternate(triton, sides, message, in_flight, options):
    """Returns each side's rounds. The order is reversed every round, so drift favours no side."""
    results, order = {name: [] for name in sides}, list(sides)
    for side in sides.values():
        one_round(triton, side, message, in_flight, seconds=1)  # to warm up
    for _ in range(options.rounds):
        for name in order:
            found = one_round(triton, sides[name], message, in_flight, options.seconds)
            results[name].append(found)
        order.reverse()
    return results


def one_round(triton, side, message, in_flight, seconds):
    """The model must return its input. All requests share one connection."""
    data, body = message.SerializeToString(), triton.folder / "body"
    body.write_bytes(struct.pack(">BI", 0, len(data)) + data)
    command = [program("h2load"), "-c1", f"-m{in_flight}", f"-D{seconds}", "-d", body]
    command += ["-Hcontent-type: application/grpc", "-Hte: trailers"]
    command += [f"http://{side.address}{SERVICE}/ModelInfer"]
    front, back = [] if side is triton else side.family(), triton.family()

    front_cpu, back_cpu = cpu_seconds(front), cpu_seconds(back)
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    front_cpu, back_cpu = cpu_seconds(front) - front_cpu, cpu_seconds(back) - back_cpu

    with Port(side) as port:  # this also waits out what h2load abandoned
        answer = port.infer(message)
    count = int(re.search(r"(\d+) succeeded", report)[1])
    received = int(re.search(r"\((\d+)\) data", report)[1])
    # h2load does not read gRPC's status. An error has no message, so the bytes show it.
    whole = count and received >= count * (answer.ByteSize() + 5)
    if not whole or answer.raw_output_contents[0] != message.raw_input_contents[0]:
        raise RuntimeError(f"failed or wrong answers from {side.address}:\n{report}")
    return Round(count / seconds, 1000 * front_cpu / count, 1000 * back_cpu / count)
