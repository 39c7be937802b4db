"""A model with two versions that misbehave to order, and rollouts between them."""

import itertools

from gateway.config.settings import Settings
from gateway.rollouts.judge import Cause
from gateway.rollouts.published import STANDINGS
from gateway.rollouts.standing import Standing, State
from gateway.rollouts.tally import Side, Tally
from gateway.runtime.setup import Setup, first_board
from tests.loading.rig import ALL_VERSIONS, XY, Site, bearer
from tests.support import repository as models
from tests.support.servers import FEW_THREADS, Triton, wait_for

CANDIDATE = models.ModelSource("candidate", XY + "max_batch_size: 4" + ALL_VERSIONS)
ZERO = {"X": [[0.0]]}
_attempts = itertools.count(1)


def triton_with(folder, **sources):
    """Version 2 exists of those with a policy for it."""
    triton = Triton(folder, sources, FEW_THREADS, "--disable-auto-complete-config")
    for name, source in sources.items():
        if ALL_VERSIONS in source.config:
            models.write_model(triton.repository, name, source, 2)
    return triton


def rollout(model="price", **own):
    """Always a new one. A loaded machine must not roll it back for latency."""
    return {
        "from": {"model": model, "version": 1},
        "to": {"model": model, "version": 2},
        "shadow": 1,
        "steps": [50, 100],
        "step_requests": 10,
        "step_ms": 0,
        "require": {"latency_ratio": 1000},
        "attempt": next(_attempts),
    } | own


def board_with_a_rollback():
    settings = Settings.model_validate({"store": "store", "rollouts": {"price": rollout()}})
    tally = Tally(Side(9, ran={99: 9}), Side(9, ran={99: 9}), compared=9, disagreed=9)
    standing = Standing(State.ROLLED_BACK, cause=Cause.DISAGREEMENT, tally=tally)
    board = first_board(Setup(), settings)
    board.put(STANDINGS, "price", (settings.rollouts["price"].key, standing))
    return board


class RollingSite(Site):
    def report(self, tenant="ops"):
        return self.http.get("/status", headers=bearer(tenant)).json()

    def standing(self, name="price", tenant="ops"):
        return next(each for each in self.report(tenant)["rollouts"] if each["name"] == name)

    def begin(self, name="price", settings=None, **own):
        self.change(rollouts={name: rollout(**own)}, **settings or {})
        wait_for(lambda: self.standing(name)["since"])

    def version(self, name="price", key=None, **fields):
        """The one that answered, by its values and not only by its word. 0 for an error."""
        reply = self.infer(name, ZERO, key and {"X-Routing-Key": key}, **fields)
        if reply.is_error:
            return 0
        version = 1 + round(reply.json()["outputs"]["Y"][0][0] % 1 * 1e6)
        assert reply.json()["version"] == str(version)
        return version

    def send_until(self, condition, name="price", send=None):
        """Returns the standing then, and what each request gave."""
        given = []

        def step():
            given.extend(send() if send else self.version(name) for _ in range(3))
            return condition(standing := self.standing(name)) and standing

        return wait_for(step, every=0), given


def has_ended(standing):
    return standing["state"] in ("done", "rolled_back")
