"""What a token costs beside a key: `make bench-login`."""

import asyncio
import itertools
import json
import statistics
import time
from collections import defaultdict

import aiohttp

from benchmarks.measure import print_machine, print_table, run_seconds, spread
from benchmarks.servers import scratch
from gateway.config.settings import Settings
from gateway.tenants.jwks import parse_jwks
from gateway.tenants.keys import ApiKeys
from gateway.tenants.keys_file import read_keys_file
from gateway.tenants.signing_keys import KeySet
from tests.support import repository as models
from tests.support.servers import Gateway, Triton
from tests.tenants.tokens import AUDIENCE, ISSUER, Signer, bearer, key_set

ROUNDS, REQUESTS, CONNECTIONS = 7, 1500, 16
KEY = "k" * 47
BODY = json.dumps({"model": "puppet", "inputs": {"X": [1] * 16}})


def checks(settings, secrets):
    """The microseconds of the check alone."""
    oidc, keys = settings.auth.oidc, ApiKeys()
    key_sets = {(ISSUER, oidc.jwks_file): KeySet(parse_jwks(oidc.jwks_file.read_bytes(), ""))}
    keys.follow(settings, {each: read_keys_file(*each) for each in settings.keys_files}, key_sets)
    headers = [f"Bearer {secret}".encode() for secret in secrets]
    keys.check(settings, headers[0])
    began = time.process_time()
    for header in headers:
        keys.check(settings, header)
    return (time.process_time() - began) / len(headers) * 1e6


async def requests(gateway, secrets):
    """The microseconds of the worker's CPU for a whole request."""

    async def call(session, left):
        for secret in left:
            async with session.post("/infer", data=BODY, headers=bearer(secret)) as reply:
                assert reply.status == 200, await reply.text()
                await reply.read()

    (worker,), left = gateway.workers(), iter(secrets)
    async with aiohttp.ClientSession(gateway.url) as session:
        began = run_seconds(worker)
        await asyncio.gather(*[call(session, left) for _ in range(CONNECTIONS)])
        return (run_seconds(worker) - began) / len(secrets) * 1e6


def main():
    print_machine()
    signer, numbers = Signer(algorithm="RS256"), itertools.count()

    def token():
        return signer.token(groups=["search"], jti=str(next(numbers)), profile="x" * 450)

    seen, alone, whole = token(), defaultdict(list), defaultdict(list)
    with scratch() as folder:
        (folder / "keys").write_text(KEY)
        (folder / "jwks").write_bytes(key_set(signer))
        oidc = {"issuer": ISSUER, "audience": AUDIENCE, "jwks_file": str(folder / "jwks")}
        tenant = {"keys_file": str(folder / "keys"), "claims": {"groups": "search"}}
        settings = {"auth": {"oidc": oidc}, "tenants": {"search": tenant}}
        with (
            Triton(folder / "triton", {"puppet": models.puppet()}) as triton,
            Gateway(folder / "gateway", triton, **settings) as gateway,
        ):
            asyncio.run(requests(gateway, [KEY, seen] * 200))
            for _ in range(ROUNDS):
                for name, secrets in {
                    "A key": [KEY] * REQUESTS,
                    "A token that was seen": [seen] * REQUESTS,
                    "A new token each time": [token() for _ in range(REQUESTS)],
                }.items():
                    alone[name].append(checks(Settings(**settings), secrets))
                    whole[name].append(asyncio.run(requests(gateway, secrets)))
    rows = [
        (
            name,
            f"{statistics.median(alone[name]):.1f} µs",
            f"{statistics.median(costs):.0f} µs",
            spread([a / b for a, b in zip(costs, whole["A key"], strict=True)]),
        )
        for name, costs in whole.items()
    ]
    head = "Caller", "The check alone", "The worker's CPU a request", "Against a key"
    print_table(head, rows, f"RS256 tokens of {len(seen)} bytes")


if __name__ == "__main__":
    main()
