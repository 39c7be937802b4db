"""Models that sleep, so that several Tritons fit on two cores, and their callers."""

import asyncio
import json
from dataclasses import dataclass

from benchmarks.overload.generator import MARK, Load, post
from benchmarks.servers import add_model
from tests.support.repository import parameters

_MEASURED_FOR = 6


@dataclass(frozen=True)
class Case:
    name: str  # also its model's
    fixed: float
    per_row: float = 0.0
    batch: int = 1
    instances: int = 1
    batcher: str = ""  # the settings of its dynamic batcher
    merge: bool = False
    rows: int = 1  # of each request
    deadline: float = 2.0
    stated: bool = True  # or else callers hang up at their deadline

    def add_to(self, triton):
        config = f"max_batch_size: {self.batch}"
        config += f" dynamic_batching {{ {self.batcher} }}" * (self.batch > 1)
        config += " instance_group { kind: KIND_CPU }\n" * (self.instances - 1)
        config += "\n" + parameters(fixed=self.fixed, per_row=self.per_row)
        add_model(triton, self.name, "sleeping", [1], [1], config)

    def callers(self, port, patient=False):
        x = {"name": "X", "datatype": "FP32", "shape": [self.rows, 1], "data": [MARK] * self.rows}
        stated = self.stated and not patient
        headers = {"X-Timeout-Ms": round(self.deadline * 1000)} if stated else {}
        request = post(self.name, json.dumps({"inputs": [x]}).encode(), headers)
        return Load(port, request, 60 if patient else self.deadline + 0.1 * stated, b"[%.1f" % MARK)

    async def full_rate(self, triton):
        """In requests a second, from a closed loop on Triton's own port."""
        together = self.batch // self.rows * self.instances
        load = await self.callers(triton.http_port, True).closed_loop(3 * together, _MEASURED_FOR)
        ends = sorted(each.ended for each in load.samples if each.outcome == "ok")
        # Whole rounds of full batches, without the first ones and those that drain the queue.
        first, rounds = 2 * together, len(ends) // together - 5
        return rounds * together / (ends[first + rounds * together] - ends[first])

    async def offer(self, gateways, rate, seconds, seed):
        """Poisson arrivals, spread evenly over the gateways. Gives the samples."""
        if not rate:
            return await asyncio.sleep(seconds, [])
        loads = await asyncio.gather(
            *(
                self.callers(gateway.port).poisson(
                    rate / len(gateways), seconds, f"{seed} {number}"
                )
                for number, gateway in enumerate(gateways)
            )
        )
        return [sample for load in loads for sample in load.samples]
