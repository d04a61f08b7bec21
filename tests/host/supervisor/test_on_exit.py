import json
import os
import signal
import sys

import pytest

from tests.support.queue import HOLD, SlotProject

pytestmark = pytest.mark.slow

TELL = """
    import os, sys
    open("told", "a").write(sys.stdin.read())
    print("sent with", os.environ["TOKEN"])
    sys.exit(5)
"""


@pytest.fixture
def ddpctl(tmp_path):
    files = {"tell.py": TELL, "hold.py": HOLD, "fail.py": "import os\nif os.environ['RANK'] == '1': raise KeyError(7)"}
    settings = f'[job]\nsecrets = ["TOKEN"]\nmax_restarts = 1\non_exit = [{json.dumps(sys.executable)}, "tell.py"]'
    return SlotProject(tmp_path, files, settings)


def test_it_runs_once_after_the_last_attempt_with_the_status_and_changes_no_result(ddpctl):
    result = ddpctl("run", "fail.py")

    told, status = json.loads((ddpctl.path / "told").read_text()), ddpctl.status()
    assert result.returncode == 1 and "on_exit: sent with ***" in result.stdout, result
    assert "on_exit exited with code 5" in result.stdout
    assert told.keys() == status.keys() and (told["state"], told["attempt"]) == ("failed", 1)
    for field in ("host", "rank", "summary", "headline", "exit_code"):
        assert told["cause"][field] == status["cause"][field]


def test_it_runs_after_a_stop(ddpctl):
    ddpctl("start", "hold.py", "never", check=True)
    ddpctl("stop", check=True)
    assert json.loads((ddpctl.path / "told").read_text())["state"] == "stopped"


def test_the_second_host_runs_it_when_the_first_is_lost(ddpctl, tmp_path):
    first = ddpctl("start", "--json", "hold.py", "never").json()["hosts"][0]["name"]
    (journal,) = tmp_path.glob(f"state/jobs/job/{first}/runs/*/events.jsonl")
    os.kill(json.loads(journal.read_text().splitlines()[0])["supervisor"]["pid"], signal.SIGKILL)

    ddpctl.ended()
    ddpctl("stop", check=True)

    cause = json.loads((ddpctl.path / "told").read_text())["cause"]
    assert (cause["kind"], cause["host"]) == ("lost", first)
