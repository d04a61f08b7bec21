import subprocess

import pytest

from tests.support.needs import need_program
from tests.support.queue import SlotProject


@pytest.mark.slow
def test_a_run_keeps_its_command_commit_diff_and_packages_and_no_secret(tmp_path):
    ddpctl = SlotProject(tmp_path, {"job.py": "a = 1\n"}, '[job]\nsecrets = ["TOKEN"]')

    def git(*words):
        argv = [need_program("git"), "-c", "user.name=a", "-c", "user.email=a@example.org", *words]
        return subprocess.check_output(argv, cwd=ddpctl.path, text=True).strip()

    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        git(*words)
    ddpctl("run", "job.py", "--lr", 1, check=True)
    ddpctl.write({"job.py": "a = 'hunter2-x'\n", "lib/helper.py": ""})
    ddpctl("run", "job.py", "--key=hunter2-x", check=True)

    commit = git("rev-parse", "HEAD")
    assert [(run["command"], run["commit"], run["dirty"]) for run in ddpctl("runs", "--json").json()["runs"]] == [
        (["job.py", "--lr", "1"], commit, False),
        (["job.py", "--key=***"], commit, True),
    ]
    record = ddpctl("status", "--record", "--json").json()
    assert record["diff"].startswith("(not in git: lib/helper.py)\n")
    assert record["diff"].endswith("-a = 1\n+a = '***'\n")
    assert [versions["pytest"] for versions in record["packages"].values()] == [pytest.__version__] * 2
    assert f"pytest=={pytest.__version__}" in ddpctl("status", "--record").stdout
    assert f"{commit[:7]}+changes" in ddpctl("runs").stdout
