"""A worker that is meant for a GPU does not settle for the CPU."""

from pathlib import Path

import yaml

from tests.support.helpers import roamcast

COMPOSE = Path(__file__).parent.parent.parent / "docker-compose.yml"


def test_the_gpu_profile_refuses_to_run_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = yaml.safe_load(COMPOSE.read_text())["services"]["hgarn-gpu"]["command"]
    command = [tmp_path if word == "/model" else word for word in command]
    servers = "--kafka", "127.0.0.1:1", "--state", "redis://127.0.0.1:1"
    assert "no CUDA GPU" in roamcast(*command, *servers, fails=True).said
