"""Tests that need Windows Python. test_windows_layer.py runs them under Wine."""

import json
import os
import signal
import socket
import subprocess
import sys
import winreg
from pathlib import Path

import pytest

from launcher.host.agent.ports import Ports
from launcher.host.agent.session import Session
from launcher.host.runs.stacks import HOOK_FOLDER
from launcher.host.system import TAG, current
from launcher.host.system.windows import detach as windows_detach
from launcher.host.system.windows import processes as windows_processes
from tests.support.waiting import wait_until

CHECKOUT = str(Path(__file__).parents[2])
NAP = "import time\nfor _ in range(1200): time.sleep(0.1)"
SYSTEM = (
    f"import os, sys; sys.path.insert(0, {CHECKOUT!r})\nfrom launcher.host.system import current\nsystem = current()\n"
)
BREAKAWAY_OK = 0x800
GENERIC_READ, ALSO_FOLDERS = 0x80000000, 0x02000000


@pytest.fixture
def system():
    return current()


def spawn(system, code, **env):
    return system.spawn([sys.executable, "-c", code], CHECKOUT, {**os.environ, TAG: "job|0", **env})


def in_session(code, job_flags):
    """Run `code` in a job object like sshd's, close the job, and return what it printed."""
    flags = windows_detach.NO_WINDOW | 0x4
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    child = subprocess.Popen([sys.executable, "-c", SYSTEM + code], creationflags=flags, text=True, **pipes)
    job = windows_processes.Job(windows_processes.KILL_ON_JOB_CLOSE | job_flags)
    job.add(child.pid)
    windows_processes.resume(child.pid)
    output = child.communicate(timeout=120)[0]
    job.close()
    return output


def test_the_machine_is_described(system):
    assert (system.family, system.arch(), system.user()) == ("windows", "x86_64", os.getlogin())
    assert system.machine_id() == current().machine_id() and len(system.machine_id()) > 36
    assert 0 < system.memory().available <= system.memory().total


def test_every_address_of_an_adapter_is_this_machines(system):
    interfaces = system.interfaces()
    assert ("127.0.0.1", 8) in next(found.addresses for found in interfaces if found.kind == "loopback")
    for address in (address for found in interfaces for address in found.addresses if ":" not in address.ip):
        with socket.socket() as probe:
            probe.bind((address.ip, 0))
    assert not any(found.name.startswith("{") for found in interfaces)  # a GUID, which Gloo does not take


def test_pythons_come_from_path_home_and_registry_but_never_the_stores_stub(system, tmp_path, monkeypatch):
    store = tmp_path / "Local/Microsoft/WindowsApps"
    real = [
        "on path",
        "venv/Scripts",
        "miniconda3/envs/ml",
        "registered",
        store / "PythonSoftwareFoundation.Python.3.12",
    ]
    for folder in (store, *real):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "python.exe").touch()
    (tmp_path / "venv/pyvenv.cfg").touch()
    winreg.SetValue(
        winreg.HKEY_CURRENT_USER, r"Software\Python\A\3\InstallPath", winreg.REG_SZ, str(tmp_path / real[3])
    )
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "Local"))
    monkeypatch.setenv("PATH", f"{store};{tmp_path / real[0]}")
    try:
        assert system.pythons() == [str(tmp_path / folder / "python.exe") for folder in real]
    finally:
        for key in (r"A\3\InstallPath", r"A\3", "A"):
            winreg.DeleteKey(winreg.HKEY_CURRENT_USER, rf"Software\Python\{key}")


def test_an_orphan_without_the_tag_still_belongs_to_its_rank(system):
    orphan = f"subprocess.Popen([sys.executable, '-c', {NAP!r}], creationflags=subprocess.DETACHED_PROCESS)"
    rank = spawn(system, f"import os, subprocess, sys; del os.environ[{TAG!r}]; print({orphan}.pid)")
    pid = int(rank.stdout.readline())
    rank.wait()
    system.reap_orphans([])
    [(process, tag)] = system.tagged("job|").items()
    assert (process.pid, tag) == (pid, "job|0")
    system.terminate(process)
    wait_until(lambda: not system.tagged("job|"), "its end")


def test_ranks_end_with_a_killed_supervisor(system):
    code = f"print(system.spawn([sys.executable, '-c', {NAP!r}], '.', os.environ).pid, flush=True)\n{NAP}"
    supervisor = subprocess.Popen([sys.executable, "-c", SYSTEM + code], stdout=subprocess.PIPE)
    rank = system.identify(int(supervisor.stdout.readline()))
    assert rank
    supervisor.kill()
    wait_until(lambda: system.identify(rank.pid) != rank, "the rank's end")


def test_terminate_ends_one_rank_and_spares_the_other_and_the_supervisor():
    rank = "print(flush=True)\n" + NAP
    code = f"""
ranks = [system.spawn([sys.executable, "-c", {rank!r}], ".", os.environ) for _ in range(2)]
[rank.stdout.readline() for rank in ranks]
system.terminate(system.identify(ranks[0].pid))
print(ranks[0].wait(30) != 0, ranks[1].poll())"""
    assert in_session(code, 0).split() == ["True", "None"]


@pytest.mark.parametrize("way", ["breakaway", "service"])
def test_a_detached_process_outlives_the_sessions_job(tmp_path, way):
    log, go = tmp_path / "log", tmp_path / "go"
    waiter = (
        f"import time\nmessage = system.receive_message()\nwhile not os.path.exists({str(go)!r}): time.sleep(0.05)\n"
    )
    argv = [sys.executable, "-c", SYSTEM + waiter + "print(message, os.environ['FROM_SESSION'])"]
    code = "os.environ['FROM_SESSION'] = 'kept'\n"
    if way == "service":
        # In place of WMI, which Wine lacks: something outside the job that starts a command and tells it nothing.
        order = tmp_path / "order"
        follow = "while not os.path.exists('order'): time.sleep(0.05)\nsubprocess.run(json.load(open('order')))"
        subprocess.Popen([sys.executable, "-c", f"import json, os, subprocess, time\n{follow}"], cwd=tmp_path)
        code += f"""
import json
from launcher.host.system.windows import detach as windows_detach
def ask(argv):
    with open({str(order)!r} + ".new", "w") as file: json.dump(argv, file)
    os.rename(file.name, {str(order)!r})
windows_detach.ask_wmi = ask
"""
    code += f"system.spawn_detached({argv!r}, b'secret', {str(log)!r})"
    assert in_session(code, BREAKAWAY_OK if way == "breakaway" else 0) == ""
    go.touch()
    assert wait_until(lambda: log.read_text().endswith("\n") and log.read_text(), "its answer") == "b'secret' kept\n"


def test_a_job_that_could_not_outlive_its_session_is_refused(tmp_path):
    code = f"system.spawn_detached([sys.executable, '-c', 'pass'], b'', {str(tmp_path / 'log')!r})"
    assert "Refused: Windows would end the job with this session" in in_session(code, 0)


def test_a_batch_file_is_not_given_text_that_cmd_would_run(system):
    with pytest.raises(ValueError, match="batch file"):
        system.spawn(["train.CMD", "a&b"], ".", {})


def test_a_crash_is_named(system):
    rank = spawn(system, "import os; os._exit(0xC0000005 - 2**32)")
    assert system.signal_name(rank.wait()) == "STATUS_ACCESS_VIOLATION"


def test_a_blocked_rank_gives_its_stack_and_its_exception(system, tmp_path):
    code = """
import threading, time
def beside(): time.sleep(100)
def clean_up():
    print(threading.active_count(), flush=True)
    time.sleep(100)
threading.Thread(target=beside).start()
try: raise ValueError("é")
finally: clean_up()"""
    hook = os.path.join(CHECKOUT, "launcher", "host", "hook")
    rank = spawn(system, code, PYTHONPATH=hook, DDPCTL_STACK_FILE=str(tmp_path / "0"))
    assert rank.stdout.readline().strip() == b"2"
    assert system.wake_hook(system.identify(int((tmp_path / "0.pid").read_text())), str(tmp_path / "0"))
    wait_until(lambda: (tmp_path / "0.stack").exists() and (tmp_path / "0.stack").read_text(), "the stack")
    other, main = (tmp_path / "0.stack").read_text().split("\n\n")
    assert "in beside" in other and "in clean_up" in main
    report = json.loads((tmp_path / "0.exception").read_text())
    assert report.pop("traceback").endswith("ValueError: é\n") and report == {"uncaught": False, "exiting": False}
    assert rank.poll() is None
    rank.send_signal(signal.SIGTERM)


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0"])
def test_a_port_with_a_listener_on_some_addresses_is_not_free(system, tmp_path, address):
    ports = Ports(Session(system, "", str(tmp_path)))
    with socket.create_server((address, 0)) as server:
        port = ports.take(server.getsockname()[1], pinned=True, clear=False)
    ports.answerer.close()
    assert not port.free and port.holder


def test_uvs_pythons_are_taken_from_their_real_folders(system, tmp_path, monkeypatch):
    for name in ("cpython-3.13-windows-x86_64-none", "cpython-3.13.1-windows-x86_64-none"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "python.exe").touch()
    monkeypatch.setenv("UV_PYTHON_INSTALL_DIR", str(tmp_path))
    assert [path for path in system.pythons() if "cpython-" in path] == [str(tmp_path / name / "python.exe")]


def test_a_rank_replaces_and_deletes_a_file_that_is_being_read_for_a_moment(tmp_path):
    code = (
        "import pathlib, threading\n"
        "new, last = pathlib.Path('new'), pathlib.Path('last')\n"
        "new.write_text('2'), last.write_text('1')\n"
        "for change in (lambda: new.replace(last), last.unlink):\n"
        "    reader = open(last)\n"
        "    print(reader.read())\n"
        "    threading.Timer(0.2, reader.close).start()\n"
        "    change()\n"
    )
    env = {**os.environ, "PYTHONPATH": HOOK_FOLDER, "DDPCTL_HOOKS": "open_files", "DDPCTL_WORKDIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env).split() == [b"1", b"2"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("held", "access", "sharing"),
    [("save", GENERIC_READ, 3), ("save/model", GENERIC_READ, 3), ("save/model", 0, 0), ("save", 0, 0)],
    ids=["listed", "its file is read", "its file is measured", "measured"],
)
def test_a_rank_deletes_a_folder_and_makes_it_again_though_it_is_being_looked_at(tmp_path, held, access, sharing):
    code = (
        "import _winapi, os, shutil, threading\n"
        "os.mkdir('save'), open('save/model', 'w').close()\n"
        f"handle = _winapi.CreateFile({held!r}, {access}, {sharing}, 0, _winapi.OPEN_EXISTING, {ALSO_FOLDERS}, 0)\n"
        "threading.Timer(0.2, _winapi.CloseHandle, [handle]).start()\n"
        "shutil.rmtree('save'), os.mkdir('save')\n"
    )
    env = {**os.environ, "PYTHONPATH": HOOK_FOLDER, "DDPCTL_HOOKS": "open_files", "DDPCTL_WORKDIR": str(tmp_path)}
    subprocess.check_call([sys.executable, "-c", code], cwd=tmp_path, env=env)
    assert list(tmp_path.rglob("*")) == [tmp_path / "save"]
