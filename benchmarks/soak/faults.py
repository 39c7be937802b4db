"""Breaks the gateway's processes, its surroundings, Tritons and models, in a seeded order."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from time import monotonic

import psutil

from benchmarks.soak.resources import mapped_regions
from benchmarks.soak.traffic import PUPPETS
from tests.support.servers import wait_for
from tests.support.surroundings import full_tmpdir, no_more_files, wipe_tmpdir

_FILES_RUN_OUT_FOR, _AFTERMATH = 3.0, 2.0


class Faults:
    def __init__(self, gateway, tritons, rng):
        self.gateway, self._tritons, self._rng = gateway, tritons, rng
        self.connections = {}  # the callers' open connections, by port
        self.done = Counter()
        self.regions_of_killed = set()
        self.worker_killed_at = self.poisoned_until = -math.inf
        self.taken_over_at = -math.inf  # by a new coordinator
        # Until then a change of the settings may wait; and new connections too.
        self.uncoordinated_until = self.out_of_files_until = -math.inf
        self._faulted_until = dict.fromkeys(tritons, -math.inf)
        # One worker is never killed, as a kill would wipe out the evidence of a leak.
        self.never_killed = gateway.workers()[0]

    def faulted(self, since):
        """For each Triton, whether a fault has been on it at any time since then."""
        return [until > since for until in self._faulted_until.values()]

    async def run(self, until):
        kinds = [self.kill_worker, self.kill_triton, self.freeze_triton]
        kinds += [self.hang_model, self.poison_model, self.kill_coordinator]
        kinds += [
            self.freeze_coordinator,
            self.fill_tmpdir,
            self.wipe_tmpdir,
            self.run_out_of_files,
        ]
        while True:
            for index in self._rng.permutation(len(kinds)):
                pause, pick = self._rng.uniform(1, 6), int(self._rng.integers(1000))
                # The longest faults last until the gateway counts a model as hung.
                seconds = float(self._rng.choice([1, 3, 6, 14]))
                if monotonic() + pause >= until:
                    return
                await asyncio.sleep(pause)
                if dead := [t.address for t in self._tritons if t.process.poll() is not None]:
                    raise RuntimeError(f"Triton {dead[0]} died, and not by a fault of the soak")
                await kinds[index](pick, min(seconds, until - monotonic()))
                self.done[kinds[index].__name__] += 1

    async def kill_worker(self, pick, _):
        others = await asyncio.to_thread(wait_for, self._other_workers)
        victim = others[pick % len(others)]
        # Suspend the worker first, so that its list of connections is exact. Only those may break.
        victim.suspend()
        while victim.status() != psutil.STATUS_STOPPED:
            await asyncio.sleep(0.001)
        for held in victim.net_connections("tcp"):
            ours = held.raddr and held.laddr.port == self.gateway.port
            if ours and held.raddr.port in self.connections:
                self.connections[held.raddr.port].worker_was_killed = True
        self.regions_of_killed |= mapped_regions(victim)
        self.worker_killed_at = monotonic()
        victim.kill()
        _say(f"killed worker {victim.pid}")

    def _other_workers(self):
        return [worker for worker in self.gateway.workers() if worker != self.never_killed]

    async def kill_coordinator(self, *_):
        await self._await_successor(psutil.Process.kill, "killed")

    async def freeze_coordinator(self, *_):
        await self._await_successor(psutil.Process.suspend, "froze")

    async def _await_successor(self, harm, what):
        def takeovers():
            return self.gateway.log().count("has taken over")

        self.uncoordinated_until = self.taken_over_at = math.inf
        before = takeovers()
        harm(self.gateway.coordinator())
        _say(f"{what} the coordinator")
        await asyncio.to_thread(wait_for, lambda: takeovers() > before, every=0.25)
        self.taken_over_at = monotonic()
        self.uncoordinated_until = monotonic() + _AFTERMATH

    async def fill_tmpdir(self, _, seconds):
        _say(f"TMPDIR is full for {seconds:.0f} s")
        with contextlib.ExitStack() as stack:
            await asyncio.to_thread(stack.enter_context, full_tmpdir(self.gateway))
            await asyncio.sleep(seconds)

    async def wipe_tmpdir(self, *_):
        _say("TMPDIR is emptied")
        wipe_tmpdir(self.gateway)

    async def run_out_of_files(self, *_):
        _say(f"files have run out for {_FILES_RUN_OUT_FOR:.0f} s")
        self.uncoordinated_until = self.out_of_files_until = math.inf
        with no_more_files(*self.gateway.family()):
            await asyncio.sleep(_FILES_RUN_OUT_FOR)
        self.uncoordinated_until = self.out_of_files_until = monotonic() + _AFTERMATH

    async def kill_triton(self, pick, seconds):
        with self._fault(pick, f"killed for {seconds:.0f} s") as triton:
            await asyncio.to_thread(triton.stop)
            await asyncio.sleep(seconds)
            await asyncio.to_thread(triton.start)

    async def freeze_triton(self, pick, seconds):
        with self._fault(pick, f"frozen for {seconds:.0f} s") as triton:
            server = triton.server()
            server.suspend()
            try:
                await asyncio.sleep(seconds)
            finally:
                server.resume()

    async def hang_model(self, pick, seconds):
        model = PUPPETS[pick // 2 % len(PUPPETS)]
        with self._fault(pick, f"{model} hung for {seconds:.0f} s") as triton:
            triton.control(model).set("hang")
            await asyncio.sleep(seconds)
            triton.control(model).clear("hang")

    async def poison_model(self, pick, seconds):
        """It fails every request at once, as after a CUDA fault."""
        model = PUPPETS[pick // 2 % len(PUPPETS)]
        with self._fault(pick, f"{model} poisoned for {seconds:.0f} s") as triton:
            self.poisoned_until = math.inf
            triton.control(model).set("poisoned")
            await asyncio.sleep(seconds)
            triton.control(model).clear("poisoned")
            self.poisoned_until = monotonic()

    @contextlib.contextmanager
    def _fault(self, pick, what):
        triton = self._tritons[pick % len(self._tritons)]
        self._faulted_until[triton] = math.inf
        _say(f"Triton {triton.address}: {what}")
        yield triton
        self._faulted_until[triton] = monotonic()


def _say(what):
    print(f"- {time.strftime('%H:%M:%S', time.gmtime())} {what}", flush=True)
