"""Does what an operator does while traffic runs: edits the config file, loads and unloads."""

import asyncio
import hashlib
import math
import signal
from collections import Counter
from time import monotonic

import httpx
import yaml

from benchmarks.soak.callers import RECOVERY_SECONDS, SIGNER
from benchmarks.soak.traffic import ALIAS, MODELS, ON_DEMAND, TARGETS
from tests.tenants.teams import as_tenant, with_keys
from tests.tenants.tokens import AUDIENCE, ISSUER, key_set

APPLIES_WITHIN = 2.0
REFUSAL = "not reloading"  # how the log line about a bad file begins


def alias_with(weights):
    return {ALIAS: [{"model": m, "weight": w} for m, w in zip(TARGETS, weights, strict=True)]}


def shared_settings(folder):
    """Tenants with plain keys, hashed keys and tokens; an alias; loading on demand."""
    tenants = with_keys(
        folder,
        search={"share": 3, "claims": {"team": "search"}},
        batch={"claims": {"team": "batch"}},
        guest={"models": ["text"]},
        ops={"admin": True},
    )
    (folder / "search.keys").write_text(f"sha256:{hashlib.sha256(b'search-key').hexdigest()}\n")
    (folder / "jwks.json").write_bytes(key_set(SIGNER))
    return {
        "auth": {"oidc": {"issuer": ISSUER, "audience": AUDIENCE, "jwks_file": "jwks.json"}},
        "tenants": tenants,
        "scale_to_zero": True,
        "aliases": alias_with([1, 1]),
        "loading": {"on_demand": True, "max_models": len(MODELS) + len(ON_DEMAND) // 2},
    }


class Operator:
    def __init__(self, gateway, rng, faults, results):
        self._gateway, self._rng, self._faults, self._results = gateway, rng, faults, results
        self._config = gateway.folder / "gateway.yaml"
        self._settings = yaml.safe_load(self._config.read_text())
        self._in_use_until = dict.fromkeys(TARGETS, math.inf)
        self.done = Counter()
        self._may_merge = 0  # changes that a fault may have put off until the next

    def may_serve(self, target, since):
        return self._in_use_until[target] > since

    async def run(self, until):
        kinds = [self.change_weights] * 2 + [self.save_a_bad_file, self.sighup]
        kinds += [self.load, self.unload]
        while True:
            for index in self._rng.permutation(len(kinds)):
                if monotonic() + (pause := self._rng.uniform(APPLIES_WITHIN - 1, 5)) >= until:
                    return
                await asyncio.sleep(pause)
                began = monotonic()
                await kinds[index]()
                await asyncio.sleep(1)
                self._may_merge += self._faults.uncoordinated_until > began
                self.done[kinds[index].__name__] += 1

    async def change_weights(self):
        weight = int(self._rng.choice([0, 10, 50, 100]))
        self._settings["aliases"] = alias_with(weights := [weight, 100 - weight])
        self._settings["rollouts"]["bad"]["attempt"] += 1
        self._settings["tenants"]["search"]["share"] = self._rng.uniform(1, 5)
        for target, own in zip(TARGETS, weights, strict=True):
            ends = min(self._in_use_until[target], monotonic() + APPLIES_WITHIN)
            self._in_use_until[target] = math.inf if own else ends
        self._config.write_text(yaml.safe_dump(self._settings))

    async def save_a_bad_file(self):
        self._config.write_text(self._rng.choice(["", "tenants: [", "port: 8080"]))
        await asyncio.sleep(APPLIES_WITHIN)
        self._config.write_text(yaml.safe_dump(self._settings))

    async def sighup(self):
        self._gateway.process.send_signal(signal.SIGHUP)

    async def load(self):
        """An unload follows, as a model that an admin has loaded leaves the others less room."""
        await self._ask("load", model := self._rng.choice(list(ON_DEMAND)))
        await asyncio.sleep(1)
        await self._ask("unload", model)

    async def unload(self):
        await self._ask("unload", self._rng.choice(list(ON_DEMAND)))

    async def _ask(self, action, model):
        began = monotonic()
        url = f"{self._gateway.url}/v2/repository/models/{model}/{action}"
        try:
            async with httpx.AsyncClient(timeout=90, trust_env=False) as client:
                reply = await client.post(url, headers=as_tenant("ops"))
        except httpx.TransportError as error:
            if self._faults.worker_killed_at < began:
                self._results.violate(f"no answer to an admin's {action}", repr(error))
            return
        if not (reply.is_success or any(self._faults.faulted(began - RECOVERY_SECONDS))):
            self._results.violate(f"an admin's {action} failed", reply.text)

    def check_reloads(self):
        """Every save and signal must have been counted, once, unless a fault met it."""
        done = self.done
        bad = done["save_a_bad_file"]
        expected = {"ok": done["change_weights"] + done["sighup"] + bad, "error": bad}
        found = {
            each: self._gateway.metric("config_reloads_total", result=each) for each in expected
        }
        # A file that cannot be opened is refused, and then applied.
        slack = self._may_merge + self._faults.done["run_out_of_files"]
        if any(abs(found[each] - expected[each]) > slack for each in expected):
            self._results.violate("reloads", f"{found} were counted, not {expected}")
