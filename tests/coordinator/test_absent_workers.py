"""What the coordinator makes of a worker that has died or frozen. No I/O."""

from types import SimpleNamespace

import pytest

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.health.keeper import HealthKeeper
from gateway.health.worker_news import LOADS, NEWS, QUEUED, WorkerNews
from gateway.runtime.board import Board
from gateway.runtime.hub import Member
from gateway.runtime.messages import Handlers


@pytest.mark.parametrize("how", ["died", "froze"])
async def test_its_load_and_its_queue_no_longer_count(how):
    """Or the other workers would keep leaving room in Triton for calls that have long ended."""
    board, workers = Board(), [Member(pid=pid) for pid in (1, 2, 3)]
    hub = SimpleNamespace(board=board, handlers=Handlers(), members=workers.copy())
    hub.on_join, hub.on_absence, hub.publish_workers = [], [], lambda: None
    cluster = SimpleNamespace(replicas={}, note_use=lambda names: None)
    HealthKeeper(LiveSettings(Settings()), hub, cluster)
    news = WorkerNews({}, [("a", "m/1", 4, True)], {"m": 7}, set(), {}, False, False, "")
    for worker in workers * 2:
        hub.on_join[0](worker, handlers := Handlers())
        handlers[NEWS.name](news)
    assert board[LOADS].keys() == board[QUEUED].keys() == {1, 2, 3}

    if how == "died":
        hub.members.remove(workers[1])
    hub.on_absence[0](workers[1])
    assert board[LOADS].keys() == board[QUEUED].keys() == {1, 3}
