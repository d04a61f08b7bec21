import json
import os
import subprocess
import sys

import pytest

from tests.support import processes
from tests.support.lab import CHECKOUT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

PROGRAM = """
import json, os, sys, time
from launcher.host.system import current

def main():
    message = current().receive_message()
    if message == b"fail":
        sys.exit("the reason")
    open_files = [n for n in range(3, 256) if os.path.exists(f"/proc/self/fd/{n}")]
    found = {"pid": os.getpid(), "size": len(message), "open": open_files, "forked": "marker" in sys.modules}
    print(json.dumps(found), flush=True)
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.02)
    print("outlived the agent")
"""
AGENT = """
import os, sys, types
sys.path[:0] = sys.argv[1:]
from launcher.host.system import current
folder = sys.argv[2]
sys.modules["marker"] = types.ModuleType("marker")
held = os.open(folder + "/held", os.O_CREAT | os.O_RDWR)
os.set_inheritable(held, True)
system = current()
with system.prepare_to_detach():
    server = int(open(f"/proc/self/task/{os.getpid()}/children").read())
    STEPS
"""
DETACH = 'system.detach(folder, "program", folder + "/go", {}, folder + "/{}")'


@pytest.fixture
def run_agent(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "run.py").write_text(
        f"import sys\nsys.path[:0] = {[str(CHECKOUT), str(tmp_path)]}\n__import__(sys.argv.pop(1)).main()"
    )

    def run(*steps):
        # Reading the output to its end also proves that no detached process holds it open.
        argv = [sys.executable, "-c", AGENT.replace("STEPS", "; ".join(steps)), CHECKOUT, tmp_path]
        return subprocess.run(argv, capture_output=True, start_new_session=True, timeout=60)

    yield run
    (tmp_path / "go").touch()


def report(log):
    return json.loads(wait_until(lambda: log.exists() and log.read_text().endswith("\n") and log.read_text()))


def test_a_forked_program_holds_nothing_of_the_agents_and_outlives_its_process_group(run_agent, tmp_path):
    run_agent(DETACH.format("bytes(300_000)", "log"), "os.killpg(0, 9)")

    found = report(tmp_path / "log")
    assert (found["forked"], found["size"], found["open"]) == (True, 300_000, [])
    assert processes.find(found["pid"]).command == f"{sys.executable} program {tmp_path}/go"
    assert os.getsid(found["pid"]) != found["pid"]  # so that it can never acquire a terminal
    (tmp_path / "go").touch()
    wait_until(lambda: "outlived the agent" in (tmp_path / "log").read_text())


def test_each_program_is_forked_and_none_stays_below_the_agent(run_agent, tmp_path):
    children = 'print(repr(open(f"/proc/{server}/task/{server}/children").read()))'
    agent = run_agent(DETACH.format("b''", "first"), DETACH.format("b''", "second"), children)

    assert (agent.returncode, agent.stdout) == (0, b"''\n")
    assert report(tmp_path / "first")["forked"] and report(tmp_path / "second")["forked"]


def test_a_program_that_gives_up_leaves_its_reason_in_the_log(run_agent, tmp_path):
    run_agent(DETACH.format("b'fail'", "log"))

    wait_until(lambda: (tmp_path / "log").read_text() == "the reason\n")


def test_a_new_interpreter_is_started_once_the_server_has_gone(run_agent, tmp_path):
    run_agent("os.kill(server, 9)", "os.waitpid(server, 0)", DETACH.format("b'hello'", "log"))

    found = report(tmp_path / "log")
    assert (found["forked"], found["size"]) == (False, 5)
