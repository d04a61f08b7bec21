import json

import pytest

from tests.support.queue import SlotProject
from tests.support.waiting import wait_until

SCRIPT = """
    import os
    answer = 41
    if os.environ["RANK"] == "1":
        breakpoint()
        print("answer", answer)
"""


@pytest.mark.slow
def test_pdbs_own_set_trace_waits_too(tmp_path):
    ddpctl = SlotProject(tmp_path, {"job.py": SCRIPT.replace("breakpoint()", "import pdb; pdb.set_trace()")})
    with ddpctl.popen("run", "job.py") as job:
        assert "rank 1 waits at" in job.stdout.readline()
        ddpctl("attach", input="answer += 1\ncontinue\n", check=True)
        assert "answer 42" in job.stdout.read() and job.wait(60) == 0


@pytest.mark.slow
def test_a_rank_waits_in_breakpoint_is_not_taken_for_hung_and_takes_commands(tmp_path):
    ddpctl = SlotProject(tmp_path, {"job.py": SCRIPT}, '[job]\nhang_after = "5s"\non_hang = "stop"')
    with ddpctl.popen("run", "job.py") as job:
        assert "rank 1 waits at" in job.stdout.readline()
        wait_until(lambda: (ddpctl.status()["ranks"][1]["last_line_age"] or 0) > 7, "a silence past hang_after")

        other = ddpctl("attach", "--rank", 0)
        assert other.returncode == 1 and "choose from rank 1" in other.stderr, other
        left = ddpctl("attach", input="p answer + 1000\nanswer += 1\n", check=True)
        assert "1041" in left.stdout and "still waits" in left.stderr, left
        replies = ddpctl("attach", "--rank", 1, "--json", input="p answer\ncontinue\n", check=True).stdout.splitlines()

        assert [(reply["output"], reply["waiting"]) for reply in map(json.loads, replies)] == [
            ("(Pdb) ", True),
            ("42\n(Pdb) ", True),
            ("", False),
        ]
        assert "answer 42" in job.stdout.read() and job.wait(60) == 0
    assert "no rank of job waits" in ddpctl("attach").stderr
