"""A candidate that is another model, on a Triton that the gateway starts, loads and may restart."""

import pytest

from tests.loading.rig import XY
from tests.rollouts.rig import ZERO, RollingSite, has_ended, rollout
from tests.support import repository as models
from tests.support.servers import FEW_THREADS, wait_for

pytestmark = pytest.mark.slow


def test_one_that_does_not_load_or_hangs_leaves_triton_and_the_callers_alone(tmp_path):
    puppet = models.puppet("max_batch_size: 4")
    sources = {"old": models.ModelSource("candidate", XY + "max_batch_size: 4")}
    repository = models.write_repository(tmp_path, sources | {"broken": puppet, "stuck": puppet})
    models.Control(repository, "broken").set("broken")
    models.Control(repository, "stuck").set("hang")
    settings = {
        "arguments": ("serve", "--model-repository", repository, "--", FEW_THREADS),
        "workers": 1,
        "models": {"stuck": {"timeout_ms": 5000, "probe": {"inputs": ZERO}}},
        "store": "store",
        "loading": {"on_demand": True},
        "health": {"hung_after_ms": 1000, "restart_after_ms": 1, "probe_interval_ms": 200},
        "rollouts": {to: rollout(to=to, **{"from": "old"}) for to in ("broken", "stuck")},
    }
    with RollingSite(tmp_path / "site", **settings) as site:

        def send():
            assert site.status("ready") == 200
            replies = [site.infer(name, ZERO) for name in settings["rollouts"]]
            return {reply.json()["model"] for reply in replies}

        standing, served = site.send_until(has_ended, "stuck", send)
        assert standing["cause"] == "health" and set().union(*served) == {"old"}
        waiting = wait_for(
            lambda: (now := site.standing("broken"))["to"]["state"] == "failed" and now
        )
        assert (waiting["state"], waiting["reason"]) == (
            "shadowing",
            "to is failed, so callers get from",
        )

        # A reload does not cure it, after which Triton would be restarted for any other model.
        wait_for(lambda: len(models.Control(repository, "stuck").pids()) > 1 and send())
        wait_for(lambda: send() and site.standing("stuck")["to"]["state"] == "hung")
        assert site.status("triton") == 200 and send() == {"old"}
        assert not [each for each in site.report()["events"] if each["kind"] == "restart"]
