"""The bootstrap, on the Windows build of PowerShell 7 under Wine, started as Windows' sshd starts a command."""

import base64
import contextlib
import re

import pytest

from launcher.host.agent.calls import runs
from launcher.host.system.windows import detach as windows_detach
from launcher.remote import bundle, powershell
from launcher.remote.agent import Agent
from launcher.remote.process import ProcessChannel
from tests.support.cluster import run
from tests.support.waiting import wait_until
from tests.support.wine import POWERSHELL, PYTHON, windows_path

NO_PYTHON = {"WINEPATH": windows_path(POWERSHELL)}


@contextlib.contextmanager
def boot(wine, python=None, shell="cmd", **variables):
    env = {**wine.variables, "SSH_ORIGINAL_COMMAND": powershell.COMMAND, **variables}
    # Under Wine, Python does not start with a Unix file for its stderr.
    argv = ["bash", "-c", 'exec "$@" 2> >(cat >&2)', "bash", *wine.session(shell)]
    agent = Agent("box", ProcessChannel(argv, env, pipes=True, grace=60))
    try:
        yield agent, agent.boot(powershell.script(bundle.digest(), python))
    finally:
        agent.close()
    wait_until(lambda: not wine.running(), "the agent to end")


def test_the_command_means_the_same_to_every_shell_and_fits_cmd():
    assert re.fullmatch(r"[A-Za-z0-9+/= -]{1,1000}", powershell.COMMAND)


@pytest.mark.parametrize("shell", ["cmd", "powershell"])
def test_the_bundle_arrives_unharmed_and_the_agent_answers(wine, shell):
    with boot(wine, shell=shell, DDPCTL_HOME=rf"C:\state of {shell} é") as (agent, word):
        assert (word, agent.identity.family) == ("need", "windows")
        assert agent.call(runs.views, job="none", host="box") == []
        assert agent.identity.library == rf"C:\state of {shell} é\lib\{bundle.digest()}"


def test_the_users_python_is_a_path_and_never_code(wine):
    name = "it's $(exit 3) [a] é"
    (wine.home / name).symlink_to(PYTHON.parent)
    with boot(wine, f"~/{name}/python", **NO_PYTHON) as (agent, _):
        assert agent.identity.family == "windows"


def test_a_python_off_the_path_is_found_behind_a_broken_one(wine):
    (wine.drive / "broken").mkdir()
    (wine.drive / "broken/python.exe").write_text("not a program")
    with boot(wine, r"C:\broken\python.exe", **NO_PYTHON) as (_, word):
        assert word == "nopython"
    link = wine.home / "miniconda3"
    link.symlink_to(PYTHON.parent)
    try:
        with boot(wine, r"C:\broken\python.exe", **NO_PYTHON) as (agent, _):
            assert agent.identity.family == "windows"
    finally:
        link.unlink()


def test_the_stores_stub_is_never_started(wine):
    (wine.drive / "WindowsApps").symlink_to(PYTHON.parent)  # it would work, if it were tried
    with boot(wine, WINEPATH=NO_PYTHON["WINEPATH"] + r";C:\WindowsApps") as (_, word):
        assert word == "nopython"


def test_the_wmi_script_parses_and_reports_a_failure_in_words(wine):
    script = base64.b64encode(windows_detach.WMI_SCRIPT.encode("utf-16-le")).decode()
    env = {**wine.variables, "SSH_ORIGINAL_COMMAND": f"powershell -NoProfile -EncodedCommand {script}"}
    result = run(wine.session(), env=env, text=True)
    assert result.returncode == 0 and result.stdout.strip() not in ("", "started"), result
