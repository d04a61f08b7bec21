"""What users have stored must open in every later release. Add a folder for a new format, and never change one."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support.cluster import run
from tests.support.lab import CHECKOUT


@pytest.fixture
def ddpctl(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "saved_runs/format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("DDPCTL_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    return lambda *words: run([sys.executable, "-m", "launcher", *words], cwd=tmp_path, text=True)


def test_its_runs_are_listed(ddpctl):
    runs = ddpctl("runs", "--json").json()["runs"]

    assert [(each["run"][:4], each["state"], each["attempt"]) for each in runs] == [
        ("0001", "succeeded", 0),
        ("0002", "stopped", 0),
        ("0003", "failed", 1),
    ]


def test_the_failed_run_still_has_its_cause(ddpctl):
    status = ddpctl("status", "--json").json()

    assert status["master"] == {"address": "10.77.0.1", "port": 29501}
    assert [(rank["host"], rank["state"]) for rank in status["ranks"]] == [("node1", "stopped"), ("node2", "failed")]
    assert (status["cause"]["rank"], status["cause"]["summary"]) == (1, "ValueError: batch has 0 rows")


def test_every_line_is_still_there(ddpctl):
    assert ddpctl("logs", "--run", "1", "--rank", "1").stdout == "".join(
        f"[node2:1] attempt 0, step {step} é\n" for step in range(3)
    )
    assert ddpctl("logs").stdout.count("step") == 12


def test_a_new_run_follows_the_saved_ones(ddpctl, tmp_path):
    (tmp_path / "job.py").write_text("")

    assert ddpctl("run", "--json", "job.py").json()["run"].startswith("0004-")


def test_a_run_of_a_later_format_is_refused_and_kept(ddpctl, tmp_path):
    plans = list(tmp_path.glob("state/jobs/*/*/runs/0003-*/plan.json"))
    for plan in plans:
        plan.write_text(plan.read_text().replace('"format": 1', '"format": 99'))

    result = ddpctl("status")

    assert "started by a newer ddpctl" in result.stderr and result.returncode == 3
    assert all(plan.exists() for plan in plans)
