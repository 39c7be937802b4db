"""A name is nobody's word that a model's rows are separate items."""

import re
from pathlib import Path

import pytest

from tests.support import repository as models
from tests.support.servers import Gateway, wait_for

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_no_shipped_file_sets_merge_or_split():
    files = [ROOT / "docker-compose.yml", ROOT / "deploy/Dockerfile"]
    files += [file for each in ("deploy", "examples") for file in (ROOT / each).rglob("*.y*ml")]
    setting = re.compile(r"__(MERGE|SPLIT)\b|\b(merge|split):")
    assert len(files) > 20
    assert [file for file in files if setting.search(file.read_text())] == []


def test_the_demo_does_not_merge_a_users_embed_in_place_of_its_own(tmp_path):
    own = models.puppet("max_batch_size: 8 dynamic_batching {}")
    repository = models.write_repository(tmp_path / "own", {"embed": own})
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "no-weights")}
    arguments = ["demo", "--", f"--model-repository={repository}"]
    with Gateway(tmp_path, arguments=arguments, env=offline) as demo:
        assert "Starting without the `embed` model" in demo.log()
        assert demo.http.get("/models/embed").json()["merged"] is False
        with open(tmp_path / "gateway.yaml", "a") as config:
            config.write("timeout_ms: 50000\n")
        wait_for(lambda: demo.metric("config_reloads_total", result="ok"))
        assert demo.http.get("/models/embed").json()["merged"] is False
