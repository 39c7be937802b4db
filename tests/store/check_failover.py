"""Redis fails over, and the old primary stays up as a replica: `make check-redis`."""

import json

from tests.loading.rig import CONTROL, Site
from tests.support import repository as models
from tests.support.servers import Triton, wait_for
from tests.support.stores import Redis, Service


def test_the_store_and_the_rates_move_to_the_new_primary(tmp_path):
    with (
        Redis(tmp_path / "old") as old,
        Redis(tmp_path / "new") as new,
        Service(old) as service,
        Triton(tmp_path, {"m": models.puppet()}, *CONTROL, "--load-model=m") as triton,
        Site(tmp_path / "gateway", triton, store=service.setting) as site,
    ):
        new.ask("REPLICAOF", "127.0.0.1", old.port)
        assert site.control("load", "m").is_success
        wait_for(lambda: b'"m"' in new.get("loads"))
        new.ask("REPLICAOF", "NO", "ONE")
        old.ask("REPLICAOF", "127.0.0.1", new.port)
        gauges = "store_down", "rate_limit_store_down"
        wait_for(lambda: all(map(site.metric, gauges)))  # the address still leads to the replica
        service.primary = new
        wait_for(lambda: not any(map(site.metric, gauges)))
        assert "store" not in site.control("unload", "m").json()
        assert json.loads(new.get("loads"))["data"]["m"]["wanted"] is False
