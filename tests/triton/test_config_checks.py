import asyncio

from gateway.triton.config_checks import ConfigChecks


def test_checks_are_shared_and_their_rate_is_limited_for_each_model():
    checked, now = [], 0.0

    async def check(name):
        checked.append(name)

    async def flood():
        nonlocal now
        checks = ConfigChecks(check, lambda: now)
        assert checks.start("a") is checks.start("a")
        for tick in range(2000):
            now = tick / 1000
            if task := checks.start("a"):
                await task
        await checks.start("b")

    asyncio.run(flood())
    assert 20 <= checked.count("a") <= 23
    assert checked[-1] == "b"
